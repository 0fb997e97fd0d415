"""The convolution's workloads. Heads are Qwen3.5's, at the named tensor parallelism."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.gating.case import BF16, bounds
from ..runtime.gating.uses import ASCEND, CUDA, GPU, HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import HEAD_DIM, RAGGED, Limit, Workload, copy_limit, cpu_floors
from . import backward, causal_conv1d_qkv, native, reference
from .plain_backward import conv1d_qkv_gradients


class Convolution(Workload):
    operator = "causal_conv1d_qkv"
    # On avx512, the share falls to 10% when the copy stays in cache.
    floors = cpu_floors(portable=0.015, avx2=0.06, avx512=0.04, avx512bf16=0.04)

    def __init__(
        self,
        lengths: list[int],
        key_heads: int,
        heads: int,
        device: torch.device,
        *,
        head_dim: int = HEAD_DIM,
        in_slots: bool = False,
        resumes: bool = False,
    ) -> None:
        channels, count = (2 * key_heads + heads) * head_dim, len(lengths)
        self.x = torch.randn(sum(lengths), channels, dtype=BF16, device=device)
        self.weight = torch.randn(channels, 4, dtype=BF16, device=device) / 2
        self.options: dict[str, Any] = {
            "q_dim": key_heads * head_dim,
            "k_dim": key_heads * head_dim,
            "v_dim": heads * head_dim,
            "head_dim": head_dim,
            "cu_seqlens": bounds(lengths).to(device),
            "conv_states": self.x.new_zeros(count, 3, channels).mT,
            "cache_indices": torch.arange(count).int().to(device) if in_slots else None,
            "has_initial_state": resumes,
        }

    def run(self) -> tuple[Tensor, Tensor, Tensor]:
        return causal_conv1d_qkv(self.x, self.weight, **self.options)

    def plain(self) -> tuple[Tensor, Tensor, Tensor]:
        return reference.causal_conv1d_qkv(self.x, self.weight, **self.options)

    def limit(self) -> Limit:
        return copy_limit(self.x)


class ConvolutionBackward(Workload):
    operator = "causal_conv1d_qkv_backward"
    functions = backward.causal_conv1d_qkv_backward, conv1d_qkv_gradients
    floors = cpu_floors(portable=0.015, avx2=0.05, avx512=0.05, avx512bf16=0.05)

    def __init__(
        self, lengths: list[int], key_heads: int, heads: int, device: torch.device
    ) -> None:
        forward = Convolution(lengths, key_heads, heads, device)
        x, options = forward.x[None], forward.options
        super().__init__(
            x=x,
            weight=forward.weight,
            flags=native.SILU | native.L2NORM,
            out_dtype=x.dtype,
            bias=None,
            initial_states=None,
            **{name: options[name] for name in ("q_dim", "k_dim", "head_dim", "cu_seqlens")},
            **{
                f"grad_{n}": x.new_empty(*x.shape[:2], options[f"{n}_dim"]).normal_() for n in "qkv"
            },
        )

    def limit(self) -> Limit:
        # A copy moves two tensors, and this three.
        return copy_limit(self.call["x"], 1.5)


_resumed = partial(shape, resumes=True)
SHAPES = {
    "conv/27B-tp2": shape(HEADLINE, Convolution, [2048], 8, 24),
    "conv/0.8B": shape(TIMED, Convolution, [2048], 16, 16),
    "conv/9B-1000": shape(TIMED, Convolution, [1000], 16, 32),
    "conv/27B-tp16-8191": shape(TIMED, Convolution, [8191], 1, 3),
    "conv/27B-tp2-ragged": shape(TIMED, Convolution, RAGGED, 8, 24),
    "conv/27B-16384": shape(GPU, Convolution, [16384], 16, 48),
    "conv/27B-tp2-decode256": _resumed(GPU | ASCEND, Convolution, [1] * 256, 8, 24),
    "conv/27B-tp2-resumed": _resumed(CUDA | ASCEND, Convolution, [2048], 8, 24),
    "conv/27B-tp16-ragged": _resumed(CUDA, Convolution, [350, 13, 301, 1, 95, 263], 1, 3),
    "conv/27B-tp2-decode64": _resumed(CUDA, Convolution, [1] * 64, 8, 24),
    "conv/27B-ragged": _resumed(ASCEND, Convolution, [700, 3, 200, 121], 16, 48),
    "conv/9B-tp4-256": _resumed(ASCEND, Convolution, [256], 4, 8),
    "conv/0.8B-tp16-4096": _resumed(ASCEND, Convolution, [4096], 1, 1),
    "conv/tiny": shape(TINY, Convolution, [1], 1, 1, resumes=True, head_dim=16, in_slots=True),
    "conv_backward/0.8B": shape(HEADLINE, ConvolutionBackward, [2048], 16, 16),
    "conv_backward/27B-tp2-ragged": shape(TIMED, ConvolutionBackward, RAGGED, 8, 24),
}
