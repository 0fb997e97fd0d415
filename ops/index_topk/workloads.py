"""The indexer's workloads, at the end of a DeepSeek-V4 prompt of the named length."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import HEAD_DIM, Limit, Workload, cpu_floors, matmul_limit, ranges
from . import index_topk, reference


class Indexer(Workload):
    """Queries at the end of a prompt, four to each of the last keys."""

    operator = "index_topk"
    functions = index_topk, reference.index_topk
    floors = cpu_floors(portable=0.05, avx2=0.18, avx512=0.2, avx512bf16=0.2)

    def __init__(
        self,
        queries: int,
        heads: int,
        keys: int,
        k: int,
        device: torch.device,
        *,
        head_dim: int = HEAD_DIM,
    ) -> None:
        ends = keys - torch.arange(queries, dtype=torch.int32, device=device).flip(0) // 4
        super().__init__(
            q=torch.randn(queries, heads, head_dim, dtype=BF16, device=device),
            keys=torch.randn(keys, head_dim, dtype=BF16, device=device),
            weights=torch.randn(queries, heads, device=device),
            key_range=ranges(0, ends),
            k=k,
        )
        self.products = int(ends.sum()) * heads * head_dim

    def limit(self) -> Limit:
        return matmul_limit(self.products, self.call["q"].device, bf16_dots=True)


SHAPES = {
    "topk/flash-32K": shape(HEADLINE, Indexer, 32, 64, 8192, 512),
    "topk/pro-8K": shape(TIMED, Indexer, 64, 64, 2048, 1024),
    "topk/tiny": shape(TINY, Indexer, 1, 1, 4, 2, head_dim=16),
}
