"""The gated delta rule over the pieces of a plan, forward and backward.

The rule is affine in the state. From a state S, a piece ends at `transition @ S + offset`, and its
output is `readers @ S + output`. A run from S = 0 gives the second terms, and a run from S = I with
zero values the first. Ranks exchange each piece's transition and offset, its summary, and fold
those in order to learn S. So traffic does not grow with length. The gradient of the state follows
the same recurrence from the other end, with `transition.T` and `readers.T @ d_output`.

Summaries are large, so a batch of short sequences exchanges its tokens instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import ops
from ..models import libraries
from ..models.linear.dense import is_slow
from ..ops.runtime.pytorch import gradients
from .collectives import all_gather
from .host_and_device import upload
from .plan import PrefillPlan, bounds_of, checked_group, pieces_by_rank

#: q, k, v, g and beta.
Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]

# Rows that are widened to fp32 at a time: 2 MiB at Qwen3.5-0.8B's heads.
_TILE_ROWS = 256
# On an accelerator each tile takes four launches.
_DEVICE_TILE_ROWS = 4096
# Readers decay towards zero, and products that are denormal slow a CPU a hundredfold.
_NEGLIGIBLE = 2.0**-100


@dataclass(frozen=True)
class SplitRule:
    plan: PrefillPlan
    group: ProcessGroup | None
    #: Keywords of `ops.chunk_gated_delta_rule`.
    options: dict[str, Any]

    def advance(self, tokens: Tokens, states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Move `states`, which may be most of a batch's memory, to the sequences' ends in place.

        Returns the output, and the state at each local piece's start if summaries were exchanged.
        """
        if not self._exchanges_summaries(tokens):
            return self.on_all_tokens(tokens, states=states, has_initial_state=True)[0], None
        readers, transitions = self._from_identity(tokens)
        output, offsets = self.on_pieces(tokens, None)
        starts, final_state = self._fold(states.float(), transitions, offsets)
        states.copy_(final_state)
        del transitions, offsets, final_state
        with torch.autocast(output.device.type, enabled=False):
            self._add_readings(output, readers, starts)
        return output, starts

    def state_gradients(
        self, tokens: Tokens, d_output: Tensor, d_final: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From all ranks' losses, the gradient at each local piece's end and sequence's start."""
        readers, transitions = self._from_identity(tokens)
        offsets = d_final.new_zeros(len(transitions), *d_final.shape[1:])
        with torch.autocast(d_output.device.type, enabled=False):
            for piece, rows in self._tiles(_TILE_ROWS if readers.is_cpu else _DEVICE_TILE_ROWS):
                offsets[piece].baddbmm_(
                    _widened(readers, rows).mT, _by_head(d_output, rows).float()
                )
        first, *others = all_gather(d_final, checked_group(self.plan, self.group))
        return self._fold(sum(others, first), transitions.mT, offsets, backwards=True)

    def on_pieces(self, tokens: Tokens, starts: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and the end state of each local piece, as if it were a sequence."""
        return self._run(tokens, self.plan.q_lens, initial_state=starts, output_final_state=True)

    def on_all_tokens(self, tokens: Tokens, **state: Any) -> tuple[Tensor, Any]:
        """This rank's output and each sequence's end state, from whole sequences."""
        plan, group, lengths = self.plan, self.group, self.plan.piece_lens.sum(1)
        if len(plan.rows_per_rank) == 1:
            return self._run(tokens, lengths, **state)
        q, k, v, g, beta = tokens
        k, v = plan.gather(k, group, dim=1), plan.gather(v, group, dim=1)
        g, beta = plan.gather(torch.stack([g.float(), beta.float()]), group, dim=2)
        # The others' queries stay zero, since their outputs are not wanted.
        q = q.new_zeros(k.shape).index_copy_(1, upload(plan.rows, q.device), q)
        output, final_state = self._run((q, k, v, g, beta), lengths, **state)
        return plan.shard(output, dim=1), final_state

    def _run(self, tokens: Tokens, lengths: Tensor, **state: Any) -> tuple[Tensor, Any]:
        options = self.options | state
        rule: Any = (libraries if gradients.wanted(*tokens) else ops).chunk_gated_delta_rule
        output, final = rule(*tokens, cu_seqlens=bounds_of(lengths), state_v_first=False, **options)
        return output, final

    def _exchanges_summaries(self, tokens: Tokens) -> bool:
        q, _, v, _, _ = tokens
        (key_heads, key_size), (heads, value_size), plan = q.shape[2:], v.shape[2:], self.plan
        token_bytes = (key_heads * key_size + heads * value_size) * q.itemsize + 2 * heads * 4
        summary_bytes = heads * key_size * (key_size + value_size) * 4
        is_long = len(plan.restore) * token_bytes >= plan.piece_lens.numel() * summary_bytes
        return is_long and len(plan.rows_per_rank) > 1

    def _from_identity(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The [1, T, Hv, K] readers, and each local piece's transition."""
        q, k, v, g, beta = tokens
        key_size = q.shape[3]
        identity = torch.eye(key_size, dtype=torch.float32, device=q.device)
        starts = identity.expand(len(self.plan.q_lens), v.shape[2], -1, -1)
        return self.on_pieces((q, k, v.new_zeros(*v.shape[:3], key_size), g, beta), starts)

    def _add_readings(self, output: Tensor, readers: Tensor, starts: Tensor) -> None:
        if not _widens(output):
            # As in the kernels, these products read the state in the inputs' dtype.
            starts = starts.to(output.dtype)
            for piece, rows in self._tiles(len(self.plan.restore)):
                _by_head(output, rows).baddbmm_(_by_head(readers, rows), starts[piece])
            return
        for piece, rows in self._tiles(_TILE_ROWS):
            _by_head(output, rows).add_(_widened(readers, rows) @ starts[piece])

    def _tiles(self, most_rows: int) -> Iterator[tuple[int, slice]]:
        """Runs of this rank's rows, each with the local piece that it lies in."""
        for piece, (start, end) in enumerate(pairwise(accumulate(self.plan._own_lens, initial=0))):
            for first in range(start, end, max(most_rows, 1)):
                yield piece, slice(first, min(first + most_rows, end))

    def _fold(
        self, state: Tensor, transitions: Tensor, offsets: Tensor, backwards: bool = False
    ) -> tuple[Tensor, Tensor]:
        """From each local piece's summary, the state that enters it, and the last of all."""
        plan = self.plan
        own = pieces_by_rank(len(plan.rows_per_rank), plan.split)[plan.cp_rank]
        # Backends stage a second copy of what they gather, so two gathers hold less than one.
        transition_of, offset_of = self._by_piece(transitions), self._by_piece(offsets)
        entering = {}
        with torch.autocast(state.device.type, enabled=False):
            for piece in sorted(transition_of, reverse=backwards):
                if piece in own:
                    entering[piece] = state
                state = (transition_of.pop(piece) @ state).add_(offset_of.pop(piece))
        return torch.stack([entering[piece] for piece in own], dim=1).flatten(0, 1), state

    def _by_piece(self, local: Tensor) -> dict[int, Tensor]:
        """From a matrix for each local piece, every rank's: one for each sequence, by piece."""
        plan = self.plan
        owned = pieces_by_rank(len(plan.rows_per_rank), plan.split)
        by_rank = all_gather(local, checked_group(plan, self.group), in_place=True)
        return {
            piece: received[place :: len(pieces)]
            for pieces, received in zip(owned, by_rank, strict=True)
            for place, piece in enumerate(pieces)
        }


def _widens(tensor: Tensor) -> bool:
    """A CPU's own bf16 products are quick, and take denormals for zero."""
    return tensor.is_cpu and (tensor.dtype != torch.bfloat16 or is_slow(tensor))


def _widened(readers: Tensor, rows: slice) -> Tensor:
    return F.hardshrink(_by_head(readers, rows).float(), _NEGLIGIBLE)


def _by_head(tensor: Tensor, rows: slice) -> Tensor:
    """[Hv, rows, size] of [1, T, Hv, size]."""
    return tensor[0, rows].transpose(0, 1)
