"""An operator as a workload: its inputs, its plain-torch baseline and the machine's limit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

HEAD_DIM = 128
RAGGED = [700, 13, 301, 1, 95, 937]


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


def matmul_limit(products: int, device: torch.device) -> Limit:
    on_cpu = device.type == "cpu"
    size, dtype = (1024, torch.float32) if on_cpu else (8192, torch.bfloat16)
    a, b, product = torch.randn(3, size, size, dtype=dtype, device=device)
    name = "fp32 matmul" if on_cpu else "bf16 matmul"
    return Limit(name, lambda: torch.mm(a, b, out=product), products / size**3)


def ranges(starts: Tensor | int, ends: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(ends) + starts, ends], dim=1)
