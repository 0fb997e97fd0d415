"""FP8 quantisation along tokens, transposed and split by expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.pytorch import checks
from ..runtime.pytorch.replay import replayed
from . import native
from .reference import BLOCK

_FP8, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_MAX_COLUMNS = 65535 * BLOCK


@replayed
def fused_transpose_split_quant(
    x: Tensor,
    tokens_per_expert: Sequence[int] | Tensor,
    pow_2_scales: bool = False,
    *,
    out: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
    input_scales: Tensor | None = None,
    pad: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Quantise each block of 128 tokens by 1 column to FP8, transpose, and split by expert.

    Args:
        x: [M, K] bfloat16, or float8_e4m3fn with `input_scales`.
        tokens_per_expert: the M_i, as a list or CPU tensor. Without `pad`, each is a multiple of
            128, or zero, and they sum to M.
        pow_2_scales: round each multiplier down to a power of two.
        out: `(outs, scales)` to write into.
        input_scales: [M, ceil(K / 128)] float32 or float8_e8m0fnu. The values quantised are x
            times these in float32, rounded to bfloat16.
        pad: take any counts, as if rows of zeros followed each expert's up to a multiple of 128.
            Rows of x past the last expert are not read.

    Returns:
        For each expert, a [K, P_i] float8_e4m3fn tensor and its [P_i / 128, K] float32 scales,
        where P_i is M_i rounded up to a multiple of 128. A value times its scale restores x.
    """
    x, input_scales = _as_input(x, input_scales)
    checks.check_bool("pow_2_scales", pow_2_scales)
    checks.check_bool("pad", pad)
    columns = x.shape[1]
    counts = _as_counts(tokens_per_expert)

    if out is None:
        counts = _unspecialised(counts)
        flat, scales = native.quantise(x, counts, pow_2_scales, input_scales, pad)
        widths = native.padded(counts) if pad else counts
        parts = flat.view(_FP8).split_with_sizes([columns * width for width in widths])
        return (
            [part.view(columns, width) for part, width in zip(parts, widths, strict=True)],
            list(scales.split_with_sizes([width // BLOCK for width in widths])),
        )

    native.check_counts(counts, x.shape[0], pad)
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"out is {type(out).__name__}, expected a pair (outs, scales)")
    widths = native.padded(counts) if pad else counts
    _check_targets("out[0]", out[0], _FP8, x.device, [(columns, m) for m in widths])
    _check_targets(
        "out[1]", out[1], torch.float32, x.device, [(m // BLOCK, columns) for m in widths]
    )
    if counts:
        as_bytes = [target.view(torch.uint8) for target in out[0]]
        native.quantise_into(x, counts, pow_2_scales, as_bytes, list(out[1]), input_scales, pad)
    return list(out[0]), list(out[1])


def _as_input(x: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """x and its scales as the C ABI takes them, with 8-bit floats as their bytes."""
    checks.check_tensor("x", x, (torch.bfloat16, _FP8), None, ("M", "K"))
    rows, columns = x.shape
    if columns > _MAX_COLUMNS:
        raise ValueError(f"x has {columns} columns, expected at most {_MAX_COLUMNS}")
    if x.dtype != _FP8:
        checks.refuse_without(f"x in {_FP8}", input_scales=scales)
        return x, None
    if scales is None:
        raise TypeError(f"x is {_FP8}, expected input_scales with it, or torch.bfloat16")
    shape = rows, (columns + BLOCK - 1) // BLOCK
    checks.check_tensor("input_scales", scales, (torch.float32, _E8M0), x.device, shape)
    return x.view(torch.uint8), scales.view(torch.uint8) if scales.dtype == _E8M0 else scales


def _as_counts(given: Sequence[int] | Tensor) -> list[int]:
    if isinstance(given, Tensor):
        dtypes = (torch.int32, torch.int64)
        checks.check_tensor("tokens_per_expert", given, dtypes, None, ("experts",))
        checks.check_entries("tokens_per_expert", given)
        if not given.is_cpu:
            raise ValueError(f"tokens_per_expert is on {given.device}, expected the CPU or a list")
        return given.tolist()
    if not isinstance(given, list | tuple):
        raise TypeError(f"tokens_per_expert is {type(given).__name__}, expected a list or a tensor")
    for expert, count in enumerate(given):
        checks.check_int(f"tokens_per_expert[{expert}]", count, 0)
    return list(given)


def _unspecialised(counts: list[int]) -> list[int]:
    """Counts that vary, as data. torch.compile would make a graph for each pattern of 0 and 128."""
    if not torch.compiler.is_compiling():
        return counts
    if all(torch.fx.experimental.symbolic_shapes.has_static_value(count) for count in counts):
        return counts
    return torch.tensor(counts, device="cpu").tolist()


def _check_targets(
    name: str,
    targets: Sequence[Tensor],
    dtype: torch.dtype,
    device: torch.device,
    shapes: list[tuple[int, int]],
) -> None:
    if not isinstance(targets, tuple | list):
        raise TypeError(f"{name} is {type(targets).__name__}, expected a list of tensors")
    if len(targets) != len(shapes):
        raise ValueError(
            f"{name} has {len(targets)} tensors, expected {len(shapes)}, one an expert"
        )
    for expert, (target, shape) in enumerate(zip(targets, shapes, strict=True)):
        checks.check_tensor(f"{name}[{expert}]", target, (dtype,), device, shape)
        if not target.is_contiguous():
            raise ValueError(
                f"{name}[{expert}] has strides {target.stride()}, expected a contiguous tensor"
            )
