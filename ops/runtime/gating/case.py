"""What an accuracy case is, and the pieces that cases are built from."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..pytorch.entry_point import entry_points

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPE_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}
#: (Hk, Hv) of Qwen3.5's linear attention. The 35B-A3B has the 9B's.
QWEN_HEADS = {"0.8B": (16, 16), "9B": (16, 32), "27B": (16, 48)}
TP_SIZES = (1, 2, 4, 8, 16)

#: Runs the operator on a device, and returns its worst error as a share of the tolerance.
Trial = Callable[[torch.device], float]


class Mismatch(Exception):
    """Something that must hold exactly does not."""


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    #: Elements of x, or of v. Emulators choose by this what they can afford.
    cost: int
    #: Draws the inputs and computes the expected result, once for any number of backends.
    build: Callable[[], Trial]
    #: Left out of the tests; run by the full gate.
    large: bool = False
    #: The dtype and the sizes by which a backend may refuse it.
    call: dict[str, object] = field(default_factory=dict)

    def is_for(self, backend: str) -> bool:
        """A backend has the gradients of every call that it takes, if only in plain torch."""
        entry = entry_points()[self.operator.removesuffix("_backward")]
        return entry.refusal(backend, **self.call) is None

    def prepare(self) -> Trial:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(self.name.encode()))
            return self.build()


def bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)


def on_device(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in options.items()}


def worst(*shares: Tensor | float) -> float:
    """The largest share of a tolerance, with NaN counted as a failure."""
    flat = torch.cat([torch.as_tensor(share).double().flatten() for share in (0.0, *shares)])
    return float(flat.nan_to_num(torch.inf, posinf=torch.inf).max())


def require_like(name: str, actual: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if actual.shape != tuple(shape) or actual.dtype != dtype or not actual.is_contiguous():
        raise Mismatch(
            f"{name} is {actual.dtype} {list(actual.shape)} with strides {actual.stride()}, "
            f"expected contiguous {dtype} {list(shape)}"
        )


def require_same(name: str, actual: Tensor, expected: Tensor) -> None:
    """Equal values with equal signs, or both NaN."""
    actual, expected = actual.cpu().float(), expected.float()
    same = actual.view(torch.int32) == expected.view(torch.int32)
    wrong = ~(same | (actual.isnan() & expected.isnan()))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{name} differs in {int(wrong.sum())} places; at {list(at)} it is "
            f"{float(actual[at])}, expected {float(expected[at])}"
        )


def placed(tensor: Tensor, device: torch.device, layout: str = "dense", axis: int = 0) -> Tensor:
    """A copy on `device` in a layout that engines pass. Gaps hold NaN, so reading one shows.

    "sliced" and "unaligned" leave a gap after each entry of `axis`, as in a fused projection.
    "far" spreads those entries past 2^31 elements. "transposed" swaps the last two strides.
    """
    if layout == "dense":
        return tensor.to(device, copy=True)
    if layout == "transposed":
        return tensor.mT.contiguous().to(device, copy=True).mT
    outer, inner = tensor.shape[: axis + 1], tensor.shape[axis + 1 :]
    if layout == "far":
        step = (2**31 // (outer.numel() - 1) // 64 + 1) * 64
        # Only the pages that are written take memory.
        rows = torch.empty(*outer, step, dtype=tensor.dtype, device=device)
        return rows[..., : inner.numel()].view(tensor.shape).copy_(tensor)
    offset, gap = {"sliced": (64, 192), "unaligned": (1, 3)}[layout]
    rows = torch.full((*outer, inner.numel() + gap), torch.nan, dtype=tensor.dtype, device=device)
    return rows[..., offset : offset + inner.numel()].view(tensor.shape).copy_(tensor)
