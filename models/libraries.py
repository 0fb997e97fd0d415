"""Training on an accelerator, where our operators have no backward kernels.

These run what transformers would: flash-linear-attention and causal-conv1d if they are installed,
and torch's convolution. Its delta rule in plain torch holds more memory than ours, and is slower.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..ops.gated_delta.reference import gates
from ..ops.runtime.pytorch.indices import on_device
from .versions import series

_FLA = "fla.ops.gated_delta_rule"
#: Earlier releases need a key head for each value head.
_FLA_TAKES_GROUPS = (0, 5)


def delta_rule_on(device: torch.device) -> Callable[..., Any] | None:
    """flash-linear-attention's `chunk_gated_delta_rule`, if it can run there."""
    return None if device.type == "cpu" else _function(_FLA, "chunk_gated_delta_rule")


def convolution_on(device: torch.device) -> Callable[..., Any] | None:
    """causal-conv1d's `causal_conv1d_fn`, likewise."""
    return _function("causal_conv1d", "causal_conv1d_fn") if device.type == "cuda" else None


def convolution_of(x: Tensor, weight: Tensor, bias: Tensor | None) -> Callable[..., Any] | None:
    """The same, if it takes [B, T, D] x and these. It reads eight channels at a time."""
    is_aligned = x.stride(1) == 1 or not any(n % 8 for n in x.stride()[:2])
    is_usual = is_aligned and not x.shape[2] % 8 and (bias is None or bias.dtype == weight.dtype)
    return convolution_on(x.device) if is_usual else None


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The operator of this name without a pool, on flash-linear-attention if that is there."""
    if (rule := delta_rule_on(q.device)) is None or "states" in options or not q.numel():
        return ops.chunk_gated_delta_rule(q, k, v, g, beta, **options)
    # Its releases differ in which of these they take, and ignore those that they do not know.
    raw = ("A_log", "dt_bias", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    g, beta = gates(g, beta, *map(options.get, raw))  # type: ignore[arg-type]
    if (group := v.shape[2] // q.shape[2]) > 1 and not _takes_groups():
        q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)

    def turned(state: Tensor | None) -> Tensor | None:
        return (
            state.mT.contiguous() if state is not None and options.get("state_v_first") else state
        )

    output, state = rule(
        *(q, k, v),
        g=g,
        beta=beta,
        scale=options.get("scale"),
        initial_state=turned(options.get("initial_state")),
        output_final_state=options.get("output_final_state", False),
        use_qk_l2norm_in_kernel=options.get("use_qk_l2norm_in_kernel", False),
        cu_seqlens=on_device(options.get("cu_seqlens"), q.device),
    )
    return output, turned(state)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    bounds: Tensor | None,
    activation: str | None = "silu",
) -> Tensor:
    """The causal convolution of [B, T, D], by a [D, W] weight.

    Args:
        history: [N, D, W - 1] what precedes each sequence.
        bounds: those of packed sequences, with B = 1.
    """
    past, library = weight.shape[1] - 1, convolution_of(x, weight, bias)

    def run(rows: Tensor, **numbers: Tensor) -> Tensor:
        if library is not None:
            found: Tensor = library(rows.mT, weight, bias, activation=activation, **numbers)
            return found.mT
        offset = None if bias is None else bias.to(weight.dtype)
        arguments = rows.mT.to(weight.dtype), weight[:, None], offset
        sums = functional.conv1d(*arguments, padding=past, groups=len(weight))[..., :-past]
        return (functional.silu(sums) if activation else sums).to(x.dtype).mT

    if (bounds := on_device(bounds, x.device)) is None:
        return run(x) if history is None else run(torch.cat([history.mT.to(x), x], 1))[:, past:]
    places = torch.arange(x.shape[1], dtype=bounds.dtype, device=x.device)
    numbers = torch.searchsorted(bounds[1:], places, right=True, out_int32=True)
    if library is not None and history is None:
        return run(x.contiguous(), seq_idx=numbers[None])

    # Each sequence is laid after its history, or after as many zeros.
    places = places.long() + past * (numbers + 1)
    laid = x.new_zeros(x.shape[1] + past * len(bounds), x.shape[2]).index_copy_(0, places, x[0])
    if history is not None:
        before = torch.arange(len(history) * past, device=x.device).view(-1, past)
        laid.index_copy_(0, (before + bounds[:-1, None]).flatten(), history.mT.flatten(0, 1).to(x))
    return run(laid[None]).index_select(1, places)


def _function(module: str, name: str) -> Callable[..., Any] | None:
    if torch.compiler.is_compiling():
        # Imported here, because it loads the compiler.
        from .patching.graph_breaks import answer, may_break_graph

        # The libraries break a graph, and ours do not.
        if not (may_break_graph() and answer(_has, module, name)):
            return None
    return getattr(_imported(module), name) if _has(module, name) else None


def _has(module: str, name: str) -> bool:
    """A program may have put `prefillkit.compat` in the library's place."""
    found = getattr(_imported(module), name, None)
    return found is not None and not getattr(found, "__module__", "").startswith("prefillkit.")


def _takes_groups() -> bool:
    return series(_imported("fla").__version__) >= _FLA_TAKES_GROUPS


@cache
def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except Exception:  # As transformers does: a library that was built for another torch.
        return None
