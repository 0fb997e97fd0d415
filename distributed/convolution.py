"""Context parallelism for Qwen3.5's convolution.

Ranks exchange each piece's last few rows, its halo. The state at any piece's start is then a choice
of rows from the halos and the initial state, so autograd takes their gradients back the same way.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import ops
from ..ops.runtime.pytorch.checks import FLOATS, check_input
from .backward_pass import any_rank_needs_gradients, shared_by_operators
from .collectives import all_gather
from .host_and_device import upload
from .plan import PrefillPlan, bounds_of, checked_group, joint_call, pieces_by_rank
from .replica import outside_graphs


@outside_graphs
def cp_causal_conv1d_qkv(
    x: Tensor,
    weight: Tensor,
    plan: PrefillPlan,
    group: ProcessGroup | None,
    *,
    q_dim: int,
    k_dim: int,
    v_dim: int,
    head_dim: int = 128,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`ops.causal_conv1d_qkv` on this rank's rows. Every rank of the CP group must call this.

    Every rank must run its backward pass too, if any does. The gradients of `weight`, `bias` and
    `initial_state` are this rank's share: sum them over the group.

    Args:
        x: [T, D], the rows of `plan`.
        initial_state: [N, D, L] each sequence's last L >= W - 1 inputs, oldest first; not modified.
            None is W - 1 zeros.

    Returns:
        q, k and v for this rank's rows, and the [N, D, L] final state, which all ranks share.
    """
    options: dict[str, Any] = {"q_dim": q_dim, "k_dim": k_dim, "v_dim": v_dim}
    options |= {"head_dim": head_dim, "bias": bias, "out_dtype": out_dtype}
    shared = {**options, "weight": weight, **shared_by_operators(initial_state)}
    with joint_call("cp_causal_conv1d_qkv", plan, group, shared):
        initial_state = _checked_state(x, weight, plan, initial_state)
        needs_gradients = any_rank_needs_gradients((x, weight, bias, initial_state), plan, group)
        starts, final_state = piece_states(x, initial_state, plan, group, needs_gradients)
        q, k, v = ops.causal_conv1d_qkv(
            x,
            weight,
            cu_seqlens=bounds_of(plan.q_lens),
            initial_states=starts[..., 1 - weight.shape[-1] :],
            **options,
        )
    if needs_gradients:
        # A rank that uses only this still gets gradients for its weights, to sum with the others'.
        final_state = final_state + q[:0].sum()
    return q, k, v, final_state


def _checked_state(
    x: Tensor, weight: Tensor, plan: PrefillPlan, initial_state: Tensor | None
) -> Tensor:
    check_input("x", x, FLOATS, None, (len(plan.rows), "D"))
    check_input("weight", weight, FLOATS, x.device, ("D", "W"), ("D", 1, "W"))
    sequences, channels, history = len(plan.piece_lens), x.shape[1], weight.shape[-1] - 1
    if not 1 <= history <= 3:
        raise ValueError(f"weight has {history + 1} taps, expected 2 to 4")
    if initial_state is None:
        initial_state = x.new_zeros(sequences, channels, history)
    check_input("initial_state", initial_state, FLOATS, x.device, (sequences, channels, "L"))
    if (columns := initial_state.shape[2]) < history:
        raise ValueError(
            f"initial_state has {columns} columns, expected at least W - 1 = {history}"
        )
    return initial_state


def _halos(x: Tensor, columns: int, plan: PrefillPlan, first_row: int) -> Tensor:
    """[pieces * L, D]: each local piece's last L rows. A shorter one begins with unread rows."""
    ends = first_row + plan.q_lens.cumsum(0)
    rows = ends[:, None] + torch.arange(-columns, 0, device=ends.device)
    # Padding keeps x in the graph, so that a rank without rows joins the backward exchange too.
    source = x if len(x) else F.pad(x, (0, 0, 0, 1))
    return source.index_select(0, upload(rows.flatten().clamp_min(0), x.device))


def piece_states(
    x: Tensor,
    initial_state: Tensor,
    plan: PrefillPlan,
    group: ProcessGroup | None,
    needs_gradients: bool = False,
    first_row: int = 0,
) -> tuple[Tensor, Tensor]:
    """The state at each local piece's start, and at each sequence's end.

    Args:
        needs_gradients: whether another rank's `x` may require grad, though this one does not.
        first_row: where the plan's rows begin in `x`.
    """
    _, channels, columns = initial_state.shape
    halos = _halos(x, columns, plan, first_row).to(initial_state.dtype)
    if needs_gradients and not halos.requires_grad:
        halos.requires_grad_()
    is_alone = len(plan.rows_per_rank) == 1
    by_rank = [halos] if is_alone else all_gather(halos, checked_group(plan, group))
    table = torch.cat([initial_state.mT.flatten(0, 1), *by_rank])
    sources = upload(_sources(columns, plan), table.device)
    states = table.index_select(0, sources.flatten()).view(*sources.shape, channels).mT
    return states[:, :-1].flatten(0, 1), states[:, -1].clone(memory_format=torch.contiguous_format)


def _sources(columns: int, plan: PrefillPlan) -> Tensor:
    """[N, local pieces + 1, L]: those states, as rows of the initial states and then the halos."""
    (sequences, pieces), device = plan.piece_lens.shape, plan.piece_lens.device
    ranks, own = len(plan.rows_per_rank), pieces_by_rank(len(plan.rows_per_rank), plan.split)
    bounds = F.pad(plan.piece_lens.cumsum(1), (1, 0))
    cuts = torch.stack([bounds[:, piece] for piece in (*own[plan.cp_rank], pieces)], dim=1)
    tokens = (cuts[..., None] + torch.arange(-columns, 0, device=device)).flatten(1)
    sequence = torch.arange(sequences, device=device)[:, None]

    # A token within L of a cut is within L of its own piece's end, so it is in that piece's halo.
    following = torch.searchsorted(bounds, tokens, right=True)
    place = upload(torch.tensor(own, device="cpu").flatten().argsort(), device)[following - 1]
    each = pieces // ranks
    halo = sequences + (place // each * sequences + sequence) * each + place % each
    # Counted from the end of an initial state, which is at token 0, or from the end of a halo.
    block = torch.where(tokens < 0, sequence, halo)
    rows = (block + 1) * columns + tokens - bounds.gather(1, following)
    return rows.view(*cuts.shape, columns)
