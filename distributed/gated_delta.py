"""Context parallelism for Qwen3.5's linear attention: the convolution and the gated delta rule.

Both carry a state along the sequence, and what a piece does to that state has a summary of fixed
size. Ranks exchange their pieces' summaries, fold them in order to learn the state at which each
piece starts, and then run the ordinary operator. So traffic does not grow with length.
The delta rule's summaries are large, so a batch of short sequences exchanges its tokens instead.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from .. import ops
from ..ops.runtime.checks import FLOATS, check_tensor
from .collectives import all_gather
from .plan import PrefillPlan, checked_group, pieces_by_rank

#: q, k, v, g and beta.
_Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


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

    Args:
        x: [T, D], the rows of `plan`.
        initial_state: [N, D, L] each sequence's last L >= W - 1 inputs, oldest first; not modified.
            None is W - 1 zeros.

    Returns:
        q, k and v for this rank's rows, and the [N, D, L] final state, which all ranks share.
    """
    check_tensor("x", x, FLOATS, None, (len(plan.rows), "D"))
    check_tensor("weight", weight, FLOATS, x.device, ("D", "W"), ("D", 1, "W"))
    sequences, channels = len(plan.piece_lens), x.shape[1]
    if initial_state is None:
        initial_state = x.new_zeros(sequences, channels, weight.shape[-1] - 1)
    check_tensor("initial_state", initial_state, FLOATS, x.device, (sequences, channels, "L"))

    # A piece's summary is its last L rows. A shorter one fills the first with rows never read.
    bounds, width = _bounds(plan.q_lens, x.device), initial_state.shape[2]
    columns = torch.arange(width, device=x.device)
    source = x if len(x) else x.new_zeros(1, channels)
    halos = source[(bounds[1:, None] - width + columns).clamp_min(0)].mT.to(initial_state.dtype)
    piece_lens = plan.piece_lens.to(x.device)

    def advance(state: Tensor, halo: Tensor, piece: int) -> Tensor:
        shifted = columns + piece_lens[:, piece, None, None]
        older = state.take_along_dim(shifted.clamp_max(width - 1), dim=2)
        return torch.where(shifted < width, older, halo)

    starts, final_state = _fold(initial_state, halos, advance, plan, group)
    q, k, v = ops.causal_conv1d_qkv(
        x,
        weight,
        q_dim=q_dim,
        k_dim=k_dim,
        v_dim=v_dim,
        head_dim=head_dim,
        bias=bias,
        cu_seqlens=bounds,
        conv_states=starts,
        has_initial_state=True,
        history="last",
        out_dtype=out_dtype,
    )
    return q, k, v, final_state


def cp_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    plan: PrefillPlan,
    group: ProcessGroup | None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> tuple[Tensor, Tensor]:
    """`ops.chunk_gated_delta_rule` on this rank's rows. Every rank of the CP group must call this.

    Args:
        q, k, v, g, beta: [1, T, ...], the rows of `plan`.
        initial_state: [N, Hv, K, V], the same on all ranks; not modified.

    Returns:
        The output for this rank's rows, and the fp32 final state, which all ranks share.
    """
    check_tensor("q", q, FLOATS, None, (1, len(plan.rows), "Hk", "K"))
    check_tensor("k", k, (q.dtype,), q.device, tuple(q.shape))
    check_tensor("v", v, (q.dtype,), q.device, (1, len(plan.rows), "Hv", "V"))
    for name, gate in (("g", g), ("beta", beta)):
        is_float = isinstance(gate, Tensor) and gate.is_floating_point()
        check_tensor(name, gate, (gate.dtype,) if is_float else FLOATS, q.device, v.shape[:3])
    state_shape = (len(plan.piece_lens), v.shape[2], q.shape[3], v.shape[3])
    states = q.new_zeros(state_shape, dtype=torch.float32)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, FLOATS, q.device, state_shape)
        states.copy_(initial_state)
    output = advance_delta_rule(
        (q, k, v, g, beta),
        states,
        plan,
        group,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
    )
    return output, states


def advance_delta_rule(
    tokens: _Tokens, states: Tensor, plan: PrefillPlan, group: ProcessGroup | None, **options: Any
) -> Tensor:
    """`cp_chunk_gated_delta_rule` in place on `states`, which may be most of a batch's memory."""
    q, k, v, g, beta = tokens
    (sequences, heads, key_size, value_size), pieces = states.shape, plan.piece_lens.shape[1]

    def rule(inputs: _Tokens, lengths: Tensor = plan.q_lens, **state: Any) -> tuple[Tensor, Any]:
        keywords: dict[str, Any] = {
            "cu_seqlens": _bounds(lengths, q.device),
            "state_v_first": False,
        }
        return ops.chunk_gated_delta_rule(*inputs, **(options | state | keywords))

    if pieces == 1:
        return rule(tokens, states=states, has_initial_state=True)[0]

    token_bytes = (q.shape[2] * key_size + heads * value_size) * q.itemsize + 2 * heads * 4
    summary_bytes = heads * key_size * (key_size + value_size) * 4
    if len(plan.restore) * token_bytes < sequences * pieces * summary_bytes:
        whole, lengths = _gather_tokens(tokens, plan, group), plan.piece_lens.sum(1)
        output = rule(whole, lengths, states=states, has_initial_state=True)[0]
        return plan.shard(output, dim=1)

    def end_state(values: Tensor, start: Tensor | None) -> Tensor:
        end: Tensor = rule((q, k, values, g, beta), initial_state=start, output_final_state=True)[1]
        return end

    def advance(state: Tensor, summary: Tensor, piece: int) -> Tensor:
        with torch.autocast(state.device.type, enabled=False):
            return (summary[..., :key_size] @ state).add_(summary[..., key_size:])

    # A piece maps a state S to transition @ S + offset. From S = 0 the rule gives the offset, and
    # from S = I with zero values it gives the transition.
    identity = torch.eye(key_size, dtype=torch.float32, device=q.device)
    identity = identity.expand(len(plan.q_lens), heads, -1, -1)
    summaries = torch.cat(
        [end_state(v.new_zeros(*v.shape[:3], key_size), identity), end_state(v, None)], dim=-1
    )
    starts, final_state = _fold(states.float(), summaries, advance, plan, group)
    states.copy_(final_state)
    del summaries, final_state
    return rule(tokens, initial_state=starts)[0]


def _gather_tokens(tokens: _Tokens, plan: PrefillPlan, group: ProcessGroup | None) -> _Tokens:
    """Every rank's rows. The others' queries stay zero, since their outputs are not wanted."""
    q, k, v, g, beta = tokens
    k, v = plan.gather(k, group, dim=1), plan.gather(v, group, dim=1)
    g, beta = plan.gather(torch.stack([g.float(), beta.float()]), group, dim=2)
    return q.new_zeros(k.shape).index_copy_(1, plan.rows.to(q.device), q), k, v, g, beta


def _bounds(lengths: Tensor, device: torch.device) -> Tensor:
    """cu_seqlens for the operators, to which a piece is a sequence."""
    return F.pad(lengths.cumsum(0), (1, 0)).to(device)


def _fold(
    state: Tensor,
    summaries: Tensor,
    advance: Callable[[Tensor, Tensor, int], Tensor],
    plan: PrefillPlan,
    group: ProcessGroup | None,
) -> tuple[Tensor, Tensor]:
    """From a summary of each local piece, the state at its start, and each sequence's last."""
    owned = pieces_by_rank(len(plan.rows_per_rank), plan.split)
    by_rank = [summaries] if len(owned) == 1 else all_gather(summaries, checked_group(plan, group))
    by_piece = {
        piece: received[place :: len(pieces)]
        for pieces, received in zip(owned, by_rank, strict=True)
        for place, piece in enumerate(pieces)
    }
    starts = []
    for piece in range(len(by_piece)):
        if piece in owned[plan.cp_rank]:
            starts.append(state)
        state = advance(state, by_piece[piece], piece)
    return torch.stack(starts, dim=1).flatten(0, 1), state
