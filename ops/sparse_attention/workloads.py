"""The sparse attention's workloads, at the end of a DeepSeek-V4 prompt of the named length."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import CUDA, GPU, HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import Limit, Workload, cpu_floors, matmul_limit, ranges
from . import reference, sparse_attention


class SparseAttention(Workload):
    """Queries at the end of a prompt, with `entries` behind them. They choose some, or see all."""

    operator = "sparse_attention"
    functions = sparse_attention, reference.sparse_attention
    floors = cpu_floors(portable=0.05, avx2=0.16, avx512=0.2, avx512bf16=0.15)

    def __init__(
        self,
        queries: int,
        heads: int,
        entries: int,
        chosen: int | None,
        device: torch.device,
        *,
        head_dim: int = 512,
        window: int = 128,
    ) -> None:
        places = torch.arange(queries, dtype=torch.int32, device=device)
        super().__init__(
            q=torch.randn(queries, heads, head_dim, dtype=BF16, device=device),
            kv=torch.randn(queries + window, head_dim, dtype=BF16, device=device),
            window=ranges(places, places + window),
            sinks=torch.randn(heads, device=device),
            entries=torch.randn(entries, head_dim, dtype=BF16, device=device),
        )
        if chosen is None:
            self.call["entry_range"] = ranges(0, torch.full_like(places, entries))
        else:
            best = torch.rand(queries, entries, device=device).topk(chosen).indices
            self.call["indices"] = best.sort().values.int()
        self.rows = window + (chosen or entries)

    def limit(self) -> Limit:
        q = self.call["q"]
        return matmul_limit(2 * self.rows * q.numel(), q.device, bf16_dots=True)


SHAPES = {
    "sparse/flash-32K": shape(HEADLINE, SparseAttention, 32, 64, 8192, 512),
    "sparse/flash-128K-ratio128": shape(TIMED, SparseAttention, 16, 64, 1024, None),
    "sparse/pro-32K": shape(TIMED, SparseAttention, 12, 128, 8192, 1024),
    "sparse/flash-tp4-32K": shape(TIMED, SparseAttention, 64, 16, 8192, 512),
    "sparse/flash-32K-4096": shape(GPU, SparseAttention, 4096, 64, 8192, 512),
    "sparse/flash-tp8-32K-4096": shape(GPU, SparseAttention, 4096, 8, 8192, 512),
    "sparse/flash-4K": shape(CUDA, SparseAttention, 4, 64, 1024, 512),
    "sparse/flash-tp2-4K-ratio128": shape(CUDA, SparseAttention, 4, 32, 32, None),
    "sparse/flash-tp8-4K-ratio128": shape(CUDA, SparseAttention, 4, 8, 32, None),
    "sparse/flash-2K-decode": shape(GPU | CUDA, SparseAttention, 1, 64, 512, 512),
    "sparse/tiny": shape(TINY, SparseAttention, 1, 1, 4, 2, head_dim=16, window=2),
}
