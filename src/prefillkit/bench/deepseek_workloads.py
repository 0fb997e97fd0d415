"""The workloads of DeepSeek-V4's operators. The rules at the top of workloads.py hold here too."""

from typing import Any

import torch
from torch import Tensor

from prefillkit import ops

from .workloads import HEAD_DIM, Limit, PrivateWorkload, Workload, copy_limit, matmul_limit

_BF16 = torch.bfloat16
_STREAMS = 4


def _ranges(starts: Tensor | int, ends: Tensor) -> Tensor:
    return torch.stack([torch.zeros_like(ends) + starts, ends], dim=1)


class SparseAttention(Workload):
    """Queries at the end of a prompt, with `entries` behind them. They choose some, or see all."""

    operator, first_floors = "sparse_attention", 2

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
        self.call: dict[str, Any] = {
            "q": torch.randn(queries, heads, head_dim, dtype=_BF16, device=device),
            "kv": torch.randn(queries + window, head_dim, dtype=_BF16, device=device),
            "window": _ranges(places, places + window),
            "sinks": torch.randn(heads, device=device),
            "entries": torch.randn(entries, head_dim, dtype=_BF16, device=device),
        }
        if chosen is None:
            self.call["entry_range"] = _ranges(0, torch.full_like(places, entries))
        else:
            best = torch.rand(queries, entries, device=device).topk(chosen).indices
            self.call["indices"] = best.sort().values.int()
        self.rows = window + (chosen or entries)

    def run(self) -> Tensor:
        return ops.sparse_attention(**self.call)

    def plain(self) -> Tensor:
        return ops.reference.sparse_attention(**self.call)

    def limit(self) -> Limit:
        return matmul_limit(2 * self.rows * self.call["q"].numel(), self.call["q"].device)


class Indexer(Workload):
    """Queries at the end of a prompt, four to each of the last keys."""

    operator, first_floors = "index_topk", 2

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
        self.call: dict[str, Any] = {
            "q": torch.randn(queries, heads, head_dim, dtype=_BF16, device=device),
            "keys": torch.randn(keys, head_dim, dtype=_BF16, device=device),
            "weights": torch.randn(queries, heads, device=device),
            "key_range": _ranges(0, ends),
            "k": k,
        }
        self.products = int(ends.sum()) * heads * head_dim

    def run(self) -> Tensor:
        return ops.index_topk(**self.call)

    def plain(self) -> Tensor:
        return ops.reference.index_topk(**self.call)

    def limit(self) -> Limit:
        return matmul_limit(self.products, self.call["q"].device)


class PackedLinear(PrivateWorkload):
    operator, module = "packed_linear", "prefillkit.ops.packed_linear"

    def __init__(
        self, tokens: int, inputs: int, outputs: int, bits: int, device: torch.device
    ) -> None:
        x = torch.randn(tokens, inputs, dtype=_BF16, device=device)
        if bits == 4:
            weight = torch.randint(256, (outputs, inputs // 2), device=device).byte()
            blocks = outputs, -(-inputs // 32)
        else:
            weight = torch.randn(outputs, inputs, device=device).to(torch.float8_e4m3fn)
            blocks = -(-outputs // 128), -(-inputs // 128)
        super().__init__(x, weight, torch.randint(118, 124, blocks, device=device).byte())

    def limit(self) -> Limit:
        x, weight, _ = self.arguments
        return matmul_limit(x.numel() * len(weight), x.device)


class Collapse(PrivateWorkload):
    operator, module = "hyper_collapse", "prefillkit.ops.hyper_connection"

    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        streams = torch.randn(tokens, _STREAMS, width, dtype=_BF16, device=device)
        projection = torch.randn(_STREAMS * (_STREAMS + 2), _STREAMS * width, device=device) / 100
        base, scale = torch.randn(len(projection), device=device), torch.ones(3, device=device)
        super().__init__(streams, projection, base, scale, 20, 1e-6, 1e-6)

    def limit(self) -> Limit:
        streams, projection, *_ = self.arguments
        return matmul_limit(len(streams) * projection.numel(), streams.device)


class Expand(PrivateWorkload):
    operator, module = "hyper_expand", "prefillkit.ops.hyper_connection"

    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        streams = torch.randn(tokens, _STREAMS, width, dtype=_BF16, device=device)
        comb = torch.rand(tokens, _STREAMS, _STREAMS, device=device)
        super().__init__(
            streams, torch.randn_like(streams[:, 0]), torch.rand_like(comb[:, 0]), comb
        )

    def limit(self) -> Limit:
        # It reads the update too.
        return copy_limit(self.arguments[0], 1 + 0.5 / _STREAMS)


class NormRope(PrivateWorkload):
    operator, module = "norm_rope", "prefillkit.ops.norm_rope"

    def __init__(self, tokens: int, heads: int, width: int, device: torch.device) -> None:
        x = torch.randn(tokens, heads, width, dtype=_BF16, device=device)
        cos, sin = torch.rand(2, tokens, width // 8, dtype=_BF16, device=device)
        super().__init__(x, None, cos, sin, 1e-6)

    def limit(self) -> Limit:
        return copy_limit(self.arguments[0])


class Pool(PrivateWorkload):
    operator, module = "softmax_pool", "prefillkit.ops.softmax_pool"

    def __init__(
        self, count: int, rate: int, width: int, device: torch.device, *, parts: int = 1
    ) -> None:
        rows = torch.randn(1, (count + parts - 1) * rate, 2 * parts * width, device=device)
        bias = torch.randn(rate, parts * width, device=device)
        opens = torch.arange(count, device=device)[None] == 0
        super().__init__(rows.to(_BF16).unfold(1, parts * rate, rate).mT, bias, opens)

    def limit(self) -> Limit:
        groups, bias, _ = self.arguments
        # It reads each row once, and writes little.
        return copy_limit(groups[:, :, : len(bias)].contiguous(), 0.5)
