"""The gated norm's workloads."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import CUDA, GPU, HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import Limit, Workload, copy_limit, cpu_floors
from . import backward, gated_norm, reference
from .plain_backward import gated_norm_gradients


class Norm(Workload):
    """An RMSNorm, a SiLU gate or both, as `patch` fuses them."""

    operator = "gated_norm"
    functions = gated_norm, reference.gated_norm
    floors = cpu_floors(portable=0.02, avx2=0.1, avx512=0.1, avx512bf16=0.1)

    def __init__(
        self,
        rows: int,
        width: int,
        device: torch.device,
        *,
        normalises: bool = True,
        gates: bool = True,
    ) -> None:
        x = torch.randn(rows, width, dtype=BF16, device=device)
        weight = torch.randn_like(x[0]) if normalises else None
        super().__init__(x, weight, torch.randn_like(x) if gates else None, 1e-6, 1.0)

    def limit(self) -> Limit:
        x, _, gate, *_ = self.arguments
        # A copy moves two tensors, and a gate is a third.
        return copy_limit(x, 1.0 if gate is None else 1.5)


class NormBackward(Workload):
    operator = "gated_norm_backward"
    functions = backward.gated_norm_backward, gated_norm_gradients
    floors = cpu_floors(portable=0.02, avx2=0.08, avx512=0.08, avx512bf16=0.08)

    def __init__(self, rows: int, width: int, device: torch.device, **options: bool) -> None:
        names = ("x", "weight", "gate", "eps", "weight_offset")
        forward = dict(zip(names, Norm(rows, width, device, **options).arguments, strict=True))
        super().__init__(grad_out=torch.randn_like(forward["x"]), **forward, sigmoid=False)

    def limit(self) -> Limit:
        # Three tensors, and with a gate five.
        return copy_limit(self.call["x"], 1.5 if self.call["gate"] is None else 2.5)


SHAPES = {
    "norm/27B-tp2-gated": shape(HEADLINE, Norm, 2048 * 24, 128),
    "norm/27B": shape(TIMED, Norm, 2048, 5120, gates=False),
    "norm/0.8B-mlp": shape(TIMED, Norm, 2048, 3584, normalises=False),
    "norm/27B-gated-16384": shape(GPU, Norm, 16384 * 48, 128),
    "norm/27B-16384": shape(GPU, Norm, 16384, 5120, gates=False),
    "norm/27B-tp2-gated-64": shape(CUDA, Norm, 64 * 24, 128),
    "norm/27B-32": shape(CUDA, Norm, 32, 5120, gates=False),
    "norm/0.8B-mlp-32": shape(CUDA, Norm, 32, 3584, normalises=False),
    "norm/tiny": shape(TINY, Norm, 1, 16),
    "norm_backward/0.8B-gated": shape(HEADLINE, NormBackward, 2048 * 16, 128),
    "norm_backward/27B": shape(TIMED, NormBackward, 2048, 5120, gates=False),
    "norm_backward/0.8B-mlp": shape(TIMED, NormBackward, 2048, 3584, normalises=False),
}
