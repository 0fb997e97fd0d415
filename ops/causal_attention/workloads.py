"""The causal attention's workloads, at Qwen3.5's heads."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import (
    Limit,
    Workload,
    copy_limit,
    cpu_floors,
    int8_matmul_limit,
    matmul_limit,
)
from . import causal_attention


def _torchs(q: Tensor, k: Tensor, v: Tensor, int8: bool = False) -> Tensor:
    """As transformers calls it: a mask is needed only after a cached prefix."""
    queries, keys = q.shape[1], k.shape[1]
    mask = None
    if 1 < queries < keys:
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=queries == keys, enable_gqa=True)
    return out.transpose(1, 2)


class Attention(Workload):
    """The last `queries` of `keys` tokens."""

    operator = "causal_attention"
    functions = causal_attention, _torchs
    floors = cpu_floors(portable=0.03, avx2=0.15, avx512=0.2, avx512bf16=0.2)
    #: How many matrix products it has.
    products = 2

    def __init__(
        self,
        queries: int,
        keys: int,
        heads: tuple[int, int],
        device: torch.device,
        size: int = 256,
        int8: bool = False,
    ) -> None:
        q = torch.randn(1, queries, heads[0], size, dtype=BF16, device=device)
        k, v = torch.randn(2, 1, heads[1], keys, size, dtype=BF16, device=device).transpose(2, 3)
        super().__init__(q, k, v, int8=int8)

    def limit(self) -> Limit:
        q, k, _ = self.arguments
        if q.shape[1] == 1:
            # Reading keys and values moves as much as copying the keys.
            return copy_limit(k)
        seen = k.shape[1] - (q.shape[1] - 1) / 2
        products = int(self.products * q.numel() * seen)
        if self.call["int8"]:
            return int8_matmul_limit(products, q.device)
        return matmul_limit(products, q.device, bf16_dots=True)


class AttentionBackward(Attention):
    operator = "causal_attention_backward"
    products = 5

    def __init__(self, tokens: int, heads: tuple[int, int], device: torch.device) -> None:
        super().__init__(tokens, tokens, heads, device)
        with torch.enable_grad():
            leaves = [t.requires_grad_() for t in self.arguments]
            self._outs = [function(*leaves) for function in self.functions]
        self._grad = torch.randn_like(leaves[0])

    def run(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self._outs[0], self.arguments, self._grad, retain_graph=True)

    def plain(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self._outs[1], self.arguments, self._grad, retain_graph=True)


SHAPES = {
    "attention/0.8B-2K": shape(HEADLINE, Attention, 2048, 2048, (8, 2)),
    "attention/0.8B-2K-int8": shape(TIMED, Attention, 2048, 2048, (8, 2), int8=True),
    "attention/27B-chunk-of-16K": shape(TIMED, Attention, 64, 16384, (24, 4)),
    "attention/9B-decode-32K": shape(TIMED, Attention, 1, 32768, (16, 4)),
    "attention/tiny": shape(TINY, Attention, 1, 2, (1, 1), size=16),
    "attention_backward/0.8B-1K": shape(HEADLINE, AttentionBackward, 1024, (8, 2)),
}
