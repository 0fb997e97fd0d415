"""Plain torch under torch.compile, as a peer."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_norm.reference import gated_norm
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.gating.workload import HEAD_DIM
from prefillkit.ops.transpose_quant.workloads import Quantisation

from .peer import Peer


def normalised_heads(c: Tensor, key_dim: int) -> list[Tensor]:
    q, k, v = (
        part.view(len(part), -1, HEAD_DIM)
        for part in c.split_with_sizes([key_dim, key_dim, c.shape[1] - 2 * key_dim], 1)
    )
    q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in (q.float(), k.float()))
    return [t.bfloat16().contiguous() for t in (q, k, v)]


def _activations(work: Convolution) -> Callable[[], Tensor]:
    x, taps = work.x, work.weight.T.float().contiguous()
    edges = work.options["cu_seqlens"].tolist()

    def convolve() -> Tensor:
        parts = []
        for a, b in pairwise(edges):
            padded = pad(x[a:b], (0, 0, 3, 0)).float()
            parts.append(
                sum((padded[j : j + b - a] * taps[j] for j in (1, 2, 3)), padded[:-3] * taps[0])
            )
        return silu(torch.cat(parts))

    return convolve


def convolution(work: Convolution) -> Peer:
    convolve, key_dim = _activations(work), work.options["q_dim"]
    return Peer(torch.compile(lambda: normalised_heads(convolve(), key_dim), dynamic=False))


def convolution_then_norm(work: Convolution) -> Peer:
    """On some chips the compiler's fusion of the two is several times slower."""
    convolve, key_dim = _activations(work), work.options["q_dim"]
    first = torch.compile(lambda: convolve().bfloat16(), dynamic=False)
    second = torch.compile(normalised_heads, dynamic=False)
    return Peer(lambda: second(first(), key_dim))


def quantisation(work: Quantisation) -> Peer:
    @torch.compile(dynamic=False)
    def quantise(transposed: Tensor) -> tuple[Tensor, Tensor]:
        blocks = transposed.float().view(len(transposed), -1, 128)
        scale = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30) / 448
        return (blocks / scale).to(torch.float8_e4m3fn).flatten(1), scale[..., 0].T.contiguous()

    transpose = torch.compile(lambda x: x.T.contiguous(), dynamic=False)
    parts = work.x.split_with_sizes(work.counts)
    return Peer(lambda: list(zip(*(quantise(transpose(part)) for part in parts), strict=True)))


def norm(work: Norm) -> Peer:
    compiled = torch.compile(gated_norm, dynamic=False)
    return Peer(lambda: compiled(*work.arguments))
