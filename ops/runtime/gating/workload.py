"""An operator as a workload: its inputs, its plain-torch baseline and the machine's limit."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..library.cpu import CpuBackend
from ..library.selection import backend_for
from ..torch_private import has_amx, has_vnni, int_mm, onednn_linear
from .case import BF16, DTYPE_NAMES, FP32

HEAD_DIM = 128
RAGGED = [700, 13, 301, 1, 95, 937]
_BF16_LEVELS = ("avx512bf16", "amx")
#: Of the square matrices whose product is a limit.
_CPU_SIZE = 1024


@dataclass(frozen=True)
class Limit:
    """`call`'s time, times `factor`, is what the machine needs for the operator's least work."""

    name: str
    call: Callable[[], object]
    factor: float = 1.0


class Workload(ABC):
    """One shape of one operator, with its inputs on a device."""

    operator: ClassVar[str]
    #: The least share of the limit that it must reach, on each target that has been timed.
    floors: ClassVar[dict[str, float]]
    #: What `run` and `plain` call, unless they are overridden: the operator, and its baseline.
    functions: ClassVar[tuple[Callable[..., Any], Callable[..., Any]]]

    def __init__(self, *arguments: Any, **call: Any) -> None:
        self.arguments, self.call = arguments, call

    def run(self) -> Any:
        return self.functions[0](*self.arguments, **self.call)

    def plain(self) -> Any:
        return self.functions[1](*self.arguments, **self.call)

    @abstractmethod
    def limit(self) -> Limit: ...


def cpu_floors(**levels: float) -> dict[str, float]:
    return {f"cpu:{level}": share for level, share in levels.items()}


def copy_limit(source: Tensor, factor: float = 1.0) -> Limit:
    target = torch.empty_like(source)
    return Limit("copy", lambda: target.copy_(source), factor)


def matmul_limit(products: int, device: torch.device, *, bf16_dots: bool = False) -> Limit:
    """torch's fastest matmul in the kernel's arithmetic. A CPU kernel multiplies in fp32, unless it
    uses `bf16_dots` and runs at a level that has them."""
    on_cpu = device.type == "cpu"
    in_fp32 = on_cpu and not (bf16_dots and _level_matches_torchs_bf16(device))
    size, dtype = _CPU_SIZE if on_cpu else 8192, FP32 if in_fp32 else BF16
    a, b, product = torch.randn(3, size, size, dtype=dtype, device=device)
    call = partial(torch.mm, a, b, out=product)
    if on_cpu and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        # In fp32, torch.mm is MKL's, which oneDNN beats on AMD's chips.
        call = min(call, partial(onednn_linear, a, b, None), key=_least_seconds)
    return Limit(f"{DTYPE_NAMES[dtype]} matmul", call, products / size**3)


def int8_matmul_limit(products: int, device: torch.device) -> Limit:
    """The same for a kernel that multiplies bytes, four to a lane where the level has their dot
    product. Without one it multiplies 16-bit integers, at about the rate of fp32."""
    backend = backend_for(device)
    level = backend.isa if isinstance(backend, CpuBackend) else ""
    uses_vnni = level in ("avx512", *_BF16_LEVELS) and has_vnni()
    if uses_vnni and not has_amx():
        a, b = torch.randint(-127, 128, (2, _CPU_SIZE, _CPU_SIZE), dtype=torch.int8)
        call = min(partial(int_mm, a, b), partial(int_mm, a, b.T), key=_least_seconds)
        return Limit("int8 matmul", call, products / _CPU_SIZE**3)
    floats = matmul_limit(products, device)
    if uses_vnni or level == "neon":
        # torch's int8 matmul uses other instructions there.
        return Limit(f"{floats.name} / 4", floats.call, floats.factor / 4)
    return floats


def _level_matches_torchs_bf16(device: torch.device) -> bool:
    """torch's bf16 matmul uses the best that the chip has, so it is no limit for a lower level."""
    backend = backend_for(device)
    if not isinstance(backend, CpuBackend):
        return False
    return backend.isa in _BF16_LEVELS and backend.isa == backend.isas()[0]


def _least_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=3))


def ranges(starts: Tensor | int, ends: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(ends) + starts, ends], dim=1)
