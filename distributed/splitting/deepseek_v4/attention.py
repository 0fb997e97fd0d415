"""The local half of an attention layer: this rank's queries read what they can see."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ....models.deepseek_v4 import selection
from ....models.deepseek_v4.attention import Queries, View, attend
from ....models.deepseek_v4.norms import Rotation
from ...collectives import all_gather
from ..family import Prefill
from .exchange import CacheWriter


class SplitAttention:
    """Stands in for the forward of every DeepseekV4Attention during one prefill."""

    def __init__(self, decoder: Any, prefill: Prefill) -> None:
        self._prefill = prefill
        self._writer = CacheWriter(decoder, prefill)
        most_queries = max(piece.size for piece in prefill.segments.pieces)
        self._choose = partial(choose_in_turn, prefill.tp, most_queries)

    def forward(
        self,
        attention: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, Rotation],
        **unused: object,
    ) -> tuple[Tensor, None]:
        prefill, segments = self._prefill, self._prefill.segments
        cos, sin = position_embeddings[attention.rope_layer_type]
        context = self._writer.write(attention, hidden_states, (cos, sin))
        parts = (segments.split(local) for local in (hidden_states, cos, sin))
        outputs = []
        for piece, rows, hidden, cos, sin in zip(
            segments.mine, context.windows, *parts, strict=True
        ):
            valid = prefill.valid[:, : prefill.past + piece.end]
            counts = (
                self._writer.counts[:, piece.start : piece.end + 1] if context.streams else None
            )
            view = View(rows, valid, self._writer.window, context.streams, counts)
            output = attend(
                attention, Queries(attention, hidden, (cos, sin)), view, (cos, sin), self._choose
            )
            outputs += [output] if piece.size else []
        # With TP the projection ends in an exchange, for which a rank without rows checks in too.
        first, *others = outputs or [F.pad(output, (0, 0, 0, 1))]
        return attention.o_b_proj(torch.cat(outputs, dim=1) if others else first), None


def choose_in_turn(
    group: ProcessGroup,
    most_queries: int,
    indexer: Any,
    hidden: Tensor,
    latent: Tensor,
    rotation: Rotation,
    keys: Tensor,
    visible: Tensor,
) -> Tensor:
    """TP ranks take the queries in turn, since a later one has more keys to score.

    Args:
        most_queries: on any CP rank. The whole replica checks in with the exchange's shape.
    """
    if group.size() == 1:
        return selection.choose(indexer, hidden, latent, rotation, keys, visible)
    own = (slice(None), slice(group.rank(), None, group.size()))
    rotation = rotation[0][own], rotation[1][own]
    chosen = selection.choose(indexer, hidden[own], latent[own], rotation, keys, visible[own])
    share = -(-most_queries // group.size())
    shares = all_gather(F.pad(chosen, (0, 0, 0, share - chosen.shape[1])), group)
    return torch.stack(shares, dim=2).flatten(1, 2)[:, : visible.shape[1]]
