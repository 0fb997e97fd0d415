"""FP8 quantisation along tokens, transposed and split by expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.replay import replayed
from . import native
from .reference import BLOCK

_FP8 = torch.float8_e4m3fn
_MAX_COLUMNS = 65535 * BLOCK


@replayed
def fused_transpose_split_quant(
    x: Tensor,
    tokens_per_expert: Sequence[int] | Tensor,
    pow_2_scales: bool = False,
    *,
    out: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Quantise each block of 128 tokens by 1 column to FP8, transpose, and split by expert.

    Args:
        x: [sum(M_i), K] bfloat16.
        tokens_per_expert: the M_i, as a list or CPU tensor. Each is a multiple of 128, or zero.
        pow_2_scales: round each multiplier down to a power of two.
        out: `(outs, scales)` to write into.

    Returns:
        For each expert, a [K, M_i] float8_e4m3fn tensor and its [M_i / 128, K] float32 scales.
        A value times its scale restores x.
    """
    checks.check_tensor("x", x, (torch.bfloat16,), None, ("M", "K"))
    checks.check_bool("pow_2_scales", pow_2_scales)
    columns = x.shape[1]
    if columns > _MAX_COLUMNS:
        raise ValueError(f"x has {columns} columns, expected at most {_MAX_COLUMNS}")
    counts = _as_counts(tokens_per_expert)

    if out is None:
        counts = _unspecialised(counts)
        flat, scales = native.quantise(x, counts, pow_2_scales)
        parts = flat.view(_FP8).split_with_sizes([columns * count for count in counts])
        return (
            [part.view(columns, count) for part, count in zip(parts, counts, strict=True)],
            list(scales.split_with_sizes([count // BLOCK for count in counts])),
        )

    native.check_counts(counts, x.shape[0])
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"out is {type(out).__name__}, expected a pair (outs, scales)")
    _check_targets("out[0]", out[0], _FP8, x.device, [(columns, m) for m in counts])
    _check_targets(
        "out[1]", out[1], torch.float32, x.device, [(m // BLOCK, columns) for m in counts]
    )
    if counts:
        as_bytes = [target.view(torch.uint8) for target in out[0]]
        native.quantise_into(x, counts, pow_2_scales, as_bytes, list(out[1]))
    return list(out[0]), list(out[1])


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
