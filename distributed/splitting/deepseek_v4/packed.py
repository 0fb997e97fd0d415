"""An attention layer on this rank's share of packed sequences.

Ranks exchange the last rows of each piece, for the window and for the entries that straddle a cut,
and then the entries. The rank that has an entry's last token pools it.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ....models.deepseek_v4.attention import Queries, View, attend
from ....models.deepseek_v4.norms import Rotation
from ....models.deepseek_v4.streams import entries_at, kv_rows, overlap_of, project, streams_of
from ...host_and_device import upload
from ..pack import Delivery, Pack
from .attention import choose_in_turn


class PackedAttention:
    """Stands in for the forward of every DeepseekV4Attention during one prefill."""

    def __init__(self, decoder: Any, pack: Pack, tp: ProcessGroup) -> None:
        self._pack, self._window = pack, decoder.config.sliding_window
        self._offsets = pack.offsets[pack.own]
        self._with_earlier = cache(pack.with_earlier)
        self._choose = partial(choose_in_turn, tp, int(pack.owners.bincount().max()))

    def forward(
        self,
        attention: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, Rotation],
        **unused: object,
    ) -> tuple[Tensor, None]:
        rotation, device = position_embeddings[attention.rope_layer_type], hidden_states.device
        deliver, places = self._with_earlier(self._window - 1)
        rows = deliver(kv_rows(attention, hidden_states, rotation))
        seen = _ranges(places + 1, (self._offsets + 1).clamp_max(self._window), device)
        streams = {n: self._stream(m, hidden_states) for n, m in streams_of(attention).items()}
        entries = self._visible(attention.compressor.compress_rate, device) if streams else None
        view = View(rows, None, self._window, streams, None, row_ranges=seen, entry_ranges=entries)
        queries = Queries(attention, hidden_states, rotation)
        return attention.o_b_proj(attend(attention, queries, view, rotation, self._choose)), None

    def _stream(self, module: Any, hidden: Tensor) -> Tensor:
        """The entries of every sequence that this rank has a part of, and one that none sees."""
        pack, rate = self._pack, module.compress_rate
        deliver, places = self._with_earlier((1 + overlap_of(module)) * rate - 1)
        is_last = (self._offsets + 1) % rate == 0
        # The operators take no empty input.
        ends = (F.pad(table[is_last], (0, 1))[None] for table in (places, self._offsets))
        raw = deliver(project(module, hidden))
        own = entries_at(module, raw, *(upload(table, raw.device) for table in ends))[:, :-1]
        has_entry = (pack.offsets + 1) % rate == 0
        wanted = self._known()[has_entry].nonzero()[:, 0]
        entries = Delivery(pack.owners[has_entry], pack.is_cut[has_entry], wanted, pack.group)(own)
        return F.pad(entries, (0, 0, 0, 1))

    def _visible(self, rate: int, device: torch.device) -> Tensor:
        pack = self._pack
        ends = (self._known() & ((pack.offsets + 1) % rate == 0)).cumsum(0)[pack.own]
        return _ranges(ends, (self._offsets + 1) // rate, device)

    def _known(self) -> Tensor:
        return self._pack.is_cut.index_fill(0, self._pack.own, True)


def _ranges(ends: Tensor, sizes: Tensor, device: torch.device) -> Tensor:
    return upload(torch.stack([ends - sizes, ends], dim=-1)[None], device)
