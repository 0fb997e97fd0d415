"""One step of a linear-attention layer, on vLLM's pools and its description of the batch.

A batch holds up to two of three kinds of sequence: decodes, prefills, and drafts to verify.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from .. import ops


class Tokens(NamedTuple):
    """The convolution's input [T, D], and the raw projections of g and beta, [T, Hv]."""

    mixed: Tensor
    a: Tensor
    b: Tensor


class _Fixed:
    """A layer's arguments that are the same in every step, which has no time to look them up."""

    def __init__(self, layer: Any) -> None:
        self.pools = history, states = layer.kv_cache
        self.head_size: int = layer.head_v_dim
        key_dim = layer.key_dim // layer.tp_size
        self.convolution: dict[str, Any] = {
            # vLLM's own class of parameter would keep the call from being replayed. Later loads
            # write to this same memory.
            "weight": layer.conv1d.weight.data,
            "q_dim": key_dim,
            "k_dim": key_dim,
            "v_dim": layer.value_dim // layer.tp_size,
            "head_dim": layer.head_k_dim,
            "conv_states": history if is_conv_state_dim_first() else history.mT,
            "history": "first",
            "pad_slot_id": NULL_BLOCK_ID,
        }
        # The engine only copies whole slots, and the CPU's kernels are faster with K first.
        v_first = not states.is_cpu
        self.rule: dict[str, Any] = {
            "states": states if v_first else states.view(*states.shape[:2], layer.head_k_dim, -1),
            "state_v_first": v_first,
            "pad_slot_id": NULL_BLOCK_ID,
            "use_gate_in_kernel": True,
            "A_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "use_beta_sigmoid_in_kernel": True,
        }

    @classmethod
    def of(cls, layer: Any) -> "_Fixed":
        fixed: _Fixed | None = vars(layer).get("prefillkit_fixed")
        if fixed is None or fixed.pools is not layer.kv_cache:
            fixed = vars(layer)["prefillkit_fixed"] = cls(layer)
        return fixed


#: From a layer, its `GDNAttentionMetadata` and some tokens to their [T, Hv, V].
_Kind = Callable[[_Fixed, Any, Tokens], Tensor]


def run(layer: Any, batch: Any, tokens: Tokens) -> Tensor:
    """The delta rule's output, [T, Hv, V]. Rows of padding are zero."""
    fixed = _Fixed.of(layer)
    first: _Kind = _verify if batch.num_spec_decodes else _decode
    if not batch.num_prefills:
        return first(fixed, batch, tokens)
    if batch.num_spec_decodes:
        first_rows, prefill_rows = batch.spec_token_indx, batch.non_spec_token_indx
    elif batch.num_decodes:
        first_rows = slice(batch.num_decode_tokens)
        prefill_rows = slice(batch.num_decode_tokens, None)
    else:
        return _prefill(fixed, batch, tokens)
    heads = tokens.mixed.new_zeros(*tokens.a.shape, fixed.head_size)
    for kind, rows in ((first, first_rows), (_prefill, prefill_rows)):
        heads[rows] = kind(fixed, batch, Tokens(*(t[rows] for t in tokens)))
    return heads


def _decode(fixed: _Fixed, batch: Any, tokens: Tokens) -> Tensor:
    slots = batch.non_spec_state_indices_tensor[: batch.num_decodes]
    bounds = batch.non_spec_query_start_loc[: batch.num_decodes + 1]
    inputs = _convolve(fixed, tokens, bounds, slots, has_initial_state=True)
    return ops.gated_delta_rule_update(*inputs, **_rule_options(fixed, bounds, slots))[0]


def _prefill(fixed: _Fixed, batch: Any, tokens: Tokens) -> Tensor:
    slots, bounds = batch.prefill_state_indices, batch.prefill_query_start_loc
    both: dict[str, Any] = {"has_initial_state": batch.prefill_has_initial_state}
    # From 0.36, the prefix cache counts on a state from the middle of a prefill.
    if (checkpoint := getattr(batch, "checkpoint", None)) is not None:
        rows = slice(batch.num_decodes, batch.num_decodes + len(slots))
        both["snapshot_offsets"] = checkpoint.checkpoint_offsets[rows]
        both["snapshot_indices"] = checkpoint.state_indices[rows]
    inputs = _convolve(fixed, tokens, bounds, slots, **both)
    options = both | _rule_options(fixed, bounds, slots)
    return ops.chunk_gated_delta_rule(*inputs, **options)[0][0]


def _verify(fixed: _Fixed, batch: Any, tokens: Tokens) -> Tensor:
    count = batch.num_spec_decodes
    slots, bounds = batch.spec_state_indices_tensor[:count], batch.spec_query_start_loc[: count + 1]
    accepted = batch.num_accepted_tokens[:count]
    # The convolution keeps all of a sequence's drafts in its first slot.
    inputs = _convolve(
        fixed, tokens, bounds, slots[:, 0], has_initial_state=True, num_accepted_tokens=accepted
    )
    options = _rule_options(fixed, bounds, slots)
    return ops.gated_delta_rule_update(*inputs, num_accepted_tokens=accepted, **options)[0]


def _convolve(
    fixed: _Fixed, tokens: Tokens, bounds: Tensor, slots: Tensor, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The delta rule's five inputs, as a batch of one."""
    mixed, a, b = (each.unsqueeze(0) for each in tokens)
    q, k, v = ops.causal_conv1d_qkv(
        mixed, cu_seqlens=bounds, cache_indices=slots, **fixed.convolution, **options
    )
    return q, k, v.view(*a.shape, fixed.head_size), a, b


def _rule_options(fixed: _Fixed, bounds: Tensor, slots: Tensor) -> dict[str, Any]:
    return {"state_indices": slots, "cu_seqlens": bounds, **fixed.rule}
