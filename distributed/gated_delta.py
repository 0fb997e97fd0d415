"""Context parallelism for Qwen3.5's gated delta rule: the call, and its autograd rule."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..ops.runtime.pytorch.checks import FLOATS, check_input
from .backward_pass import any_rank_needs_gradients, shared_by_operators
from .collectives import refuse_second_derivative
from .plan import PrefillPlan, joint_call
from .replica import outside_graphs
from .split_rule import SplitRule, Tokens


@outside_graphs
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

    Every rank must run its backward pass too, if any does. The gradients of `initial_state`,
    `A_log` and `dt_bias` are this rank's share: sum them over the group.

    Args:
        q, k, v, g, beta: [1, T, ...], the rows of `plan`.
        initial_state: [N, Hv, K, V], the same on all ranks; not modified.

    Returns:
        The output for this rank's rows, and the fp32 final state, which all ranks share.
    """
    options = {
        "scale": scale,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "use_gate_in_kernel": use_gate_in_kernel,
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
    }
    tokens, replicated = (q, k, v, g, beta), (A_log, dt_bias, initial_state)
    shared = {**options, "A_log": A_log, "dt_bias": dt_bias, **shared_by_operators(initial_state)}
    with joint_call("cp_chunk_gated_delta_rule", plan, group, shared):
        _check_inputs(tokens, plan, initial_state)
        if len(plan.rows_per_rank) == 1:
            rule = _rule(plan, group, options, A_log, dt_bias)
            return rule.on_all_tokens(tokens, initial_state=initial_state, output_final_state=True)
        needs_gradients = any_rank_needs_gradients((*tokens, *replicated), plan, group)
        # This puts the call in the graph of a rank whose own inputs need no gradients.
        anchor = torch.empty(0, device=q.device, requires_grad=needs_gradients)
        results: tuple[Tensor, Tensor] = _AcrossRanks.apply(
            plan, group, options, anchor, *tokens, *replicated
        )
    return results


def _check_inputs(tokens: Tokens, plan: PrefillPlan, initial_state: Tensor | None) -> None:
    q, k, v, g, beta = tokens
    check_input("q", q, FLOATS, None, (1, len(plan.rows), "Hk", "K"))
    check_input("k", k, (q.dtype,), q.device, tuple(q.shape))
    check_input("v", v, (q.dtype,), q.device, (1, len(plan.rows), "Hv", "V"))
    for name, gate in (("g", g), ("beta", beta)):
        is_float = isinstance(gate, Tensor) and gate.is_floating_point()
        check_input(name, gate, (gate.dtype,) if is_float else FLOATS, q.device, v.shape[:3])
    state_shape = (len(plan.piece_lens), v.shape[2], q.shape[3], v.shape[3])
    if initial_state is not None:
        check_input("initial_state", initial_state, FLOATS, q.device, state_shape)


def _rule(
    plan: PrefillPlan,
    group: ProcessGroup | None,
    options: dict[str, Any],
    A_log: Tensor | None,
    dt_bias: Tensor | None,
) -> SplitRule:
    return SplitRule(plan, group, {**options, "A_log": A_log, "dt_bias": dt_bias})


class _AcrossRanks(torch.autograd.Function):
    """One node, so that ranks make the same exchanges whichever inputs and results they use.

    It saves this rank's inputs and its pieces' start states, and nothing of another rank's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        plan: PrefillPlan,
        group: ProcessGroup | None,
        options: dict[str, Any],
        anchor: Tensor,
        *inputs: Any,
    ) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta, A_log, dt_bias, initial_state = inputs
        shape = (len(plan.piece_lens), v.shape[2], q.shape[3], v.shape[3])
        states = q.new_zeros(shape, dtype=torch.float32)
        if initial_state is not None:
            states.copy_(initial_state)
        rule = _rule(plan, group, options, A_log, dt_bias)
        output, starts = rule.advance((q, k, v, g, beta), states)
        ctx.call, ctx.has_starts = (plan, group, options), starts is not None
        ctx.save_for_backward(*inputs[:-1], initial_state if starts is None else starts)
        return output, states

    @staticmethod
    def backward(ctx: Any, d_output: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        plan, group, options = ctx.call
        # All of them, since the exchanges must not depend on which this rank wants.
        inputs: list[Any] = [
            x if x is None else x.detach().requires_grad_() for x in ctx.saved_tensors
        ]
        q, k, v, g, beta, A_log, dt_bias, state = inputs
        rule, tokens = _rule(plan, group, options, A_log, dt_bias), (q, k, v, g, beta)
        with joint_call("the backward pass of cp_chunk_gated_delta_rule", plan, group, {}):
            if ctx.has_starts:
                d_ends, d_initial = rule.state_gradients(tokens, d_output, d_final)
                with torch.enable_grad():
                    results = rule.on_pieces(tokens, state.detach())
                gradients = _gradients(results, (d_output, d_ends), inputs[:-1])
                # Every rank has the whole of it, and the shares must add up to that.
                gradients.append(d_initial.zero_() if plan.cp_rank else d_initial)
            else:
                with torch.enable_grad():
                    results = rule.on_all_tokens(
                        tokens, initial_state=state, output_final_state=True
                    )
                gradients = _gradients(results, (d_output, d_final), inputs)
        wanted = zip([None] * 4 + gradients, ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_wanted else None for gradient, is_wanted in wanted)


def _gradients(
    results: tuple[Tensor, Tensor],
    d_results: tuple[Tensor, Tensor],
    inputs: list[Tensor | None],
) -> list[Tensor | None]:
    found = iter(torch.autograd.grad(results, [x for x in inputs if x is not None], d_results))
    return [None if x is None else next(found) for x in inputs]
