"""Training on an accelerator, where our operators have no backward kernels.

These run what transformers would: flash-linear-attention and causal-conv1d if they are installed,
and torch's convolution. Its delta rule in plain torch holds more memory than ours, and is slower.
"""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..ops.gated_delta.reference import gates
from ..ops.runtime.library.selection import host_reads
from ..ops.runtime.pytorch.indices import on_device
from .bounds import is_tight
from .patching.fallbacks import tell_now

_FLA = "fla.ops.gated_delta_rule"
#: Earlier releases need a key head for each value head, and cannot use tilelang.
_RECENT_FLA = (0, 5)


def delta_rule_on(device: torch.device) -> Callable[..., Any] | None:
    """flash-linear-attention's `chunk_gated_delta_rule`, if it can run there."""
    return None if device.type == "cpu" else _function(_FLA, "chunk_gated_delta_rule")


def trainable_rule_on(device: torch.device) -> Callable[..., Any] | None:
    """The same, unless its backward pass would raise there, or in earlier releases be wrong."""
    if (rule := delta_rule_on(device)) is not None and _is_miscompiled(device):
        message = (
            "prefillkit runs the delta rule's backward pass in plain torch because this Triton "
            "miscompiles flash-linear-attention's on Hopper: install Triton 3.7.1 or tilelang"
        )
        tell_now(message, strict=False)
        return None
    return rule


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
    bounds: Any = options.get("cu_seqlens")
    if rule := trainable_rule_on(q.device) if q.numel() and "states" not in options else None:
        may_be_empty, may_end_early = _looseness(bounds, q.shape[1])
    if rule is None or (may_be_empty and not _takes_empty_sequences()):
        return ops.chunk_gated_delta_rule(q, k, v, g, beta, **options)
    # Its releases differ in which of these they take, and ignore those that they do not know.
    raw = ("A_log", "dt_bias", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    g, beta = gates(g, beta, *map(options.get, raw))  # type: ignore[arg-type]
    if (group := v.shape[2] // q.shape[2]) > 1 and _release("fla") < _RECENT_FLA:
        q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)

    if may_end_early:
        # It leaves the later rows of its output and its gradients unwritten. Ours are zeros.
        is_inside = torch.arange(q.shape[1], device=q.device)[:, None] < bounds[-1]
        q, k, v = (each.where(is_inside[..., None], 0) for each in (q, k, v))
        g, beta = g.where(is_inside, 0), beta.where(is_inside, 0)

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
        cu_seqlens=on_device(bounds, q.device),
        cu_seqlens_cpu=bounds if bounds is not None and bounds.is_cpu else None,
    )
    return output.where(is_inside[..., None], 0) if may_end_early else output, turned(state)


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


def _looseness(bounds: Tensor | None, tokens: int) -> tuple[bool, bool]:
    """Whether a sequence may be empty, and whether the last may end before the tokens do."""
    if bounds is None or is_tight(bounds):
        return False, False
    if not host_reads(bounds):
        return True, True
    return not bounds.diff().all(), bool(bounds[-1] < tokens)


@cache
def _takes_empty_sequences() -> bool:
    """Earlier releases give the sequences after one the wrong numbers."""
    number_chunks = getattr(_imported("fla.ops.utils"), "prepare_chunk_indices", None)
    bounds = torch.tensor([0, 1, 1, 2], device="cpu")
    return number_chunks is not None and int(number_chunks(bounds, 64)[-1, 0]) == 2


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


def _is_miscompiled(device: torch.device) -> bool:
    if device.type != "cuda" or not (3, 4) <= _release("triton") < (3, 7, 1):
        return False
    has_other_kernel = _release("fla") >= _RECENT_FLA and find_spec("tilelang") is not None
    is_hopper = torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and not has_other_kernel


def _release(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", getattr(_imported(name), "__version__", ""))[:3]))


@cache
def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except Exception:  # As transformers does: a library that was built for another torch.
        return None
