"""vLLM's kernels for DeepSeek-V4 as peers, on its paged FP8 caches.

Each rounds the workload's inputs to FP8 in place, so that our operator reads the same numbers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefillkit.ops.index_topk.workloads import Indexer
from prefillkit.ops.sparse_attention.workloads import SparseAttention

from .peer import Absent, Peer, require_same_choice
from .vllm import kernels, library_name

#: The rows on a page of the window's cache, and of a ratio-4 layer's.
_PAGE_ROWS = 64
#: A page's bytes are a multiple of this.
_PAGE_ALIGNMENT = 576
_ROPE_DIM, _SCALE_GROUP = 64, 64
_TOP_K = 512


def _kernel(name: str) -> Any:
    if library_name() != "_C":
        raise Absent("vLLM has its DeepSeek-V4 kernels only for chips with AVX512_BF16")
    return getattr(kernels(), name)


def _round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round x in place. Returns its E4M3 codes, and each row's scale, a power of two."""
    scales = (x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    codes = (x / scales).to(torch.float8_e4m3fn)
    x.copy_(codes.float() * scales)
    return codes, scales[..., 0]


def _pages(*fields: Tensor) -> Tensor:
    """[pages, bytes]. A page holds one field of all its rows, then the next field."""
    spare_rows = -len(fields[0]) % _PAGE_ROWS
    padded = (pad(field.view(torch.uint8), (0, 0, 0, spare_rows)) for field in fields)
    pages = torch.cat([field.view(len(field) // _PAGE_ROWS, -1) for field in padded], 1)
    return pad(pages, (0, -pages.shape[1] % _PAGE_ALIGNMENT))


def attention_cache(rows: Tensor) -> Tensor:
    """A row is FP8 with E8M0 scales, except that its rotated end stays bf16."""
    codes, scales = _round_to_fp8(rows[:, :-_ROPE_DIM].view(len(rows), -1, _SCALE_GROUP))
    parts = [part.view(torch.uint8) for part in (codes.flatten(1), rows[:, -_ROPE_DIM:])]
    return _pages(torch.cat(parts, 1), pad((scales.log2() + 127).byte(), (0, 1)))


def indexer_cache(keys: Tensor) -> Tensor:
    """A key is FP8, with one fp32 scale."""
    codes, scales = _round_to_fp8(keys)
    return _pages(codes, scales[:, None])


def _slots(ranges: Tensor) -> Tensor:
    """The rows of each range, then -1s."""
    starts, ends = ranges.long().split_with_sizes([1, 1], 1)
    rows = starts + torch.arange(int((ends - starts).max()))
    return rows.where(rows < ends, -1)


def sparse_attention(work: SparseAttention) -> Peer:
    attend, call = _kernel("flash_mla_with_kvcache_cpu"), work.call
    q, out = call["q"], torch.empty_like(call["q"])
    chosen = call["indices"].long() if "indices" in call else _slots(call["entry_range"])
    window = attention_cache(call["kv"]), _slots(call["window"]), _PAGE_ROWS
    entries = attention_cache(call["entries"]), chosen, _PAGE_ROWS

    def run() -> Tensor:
        attend(out, q, *window, *entries, call["sinks"], q.shape[-1] ** -0.5)
        return out

    return Peer(run)


def index_topk(work: Indexer) -> Peer:
    if work.call["k"] != _TOP_K:
        raise Absent(f"vLLM's CPU indexer chooses only the best {_TOP_K}")
    score, choose = _kernel("fp8_paged_mqa_logits_cpu"), _kernel("topk_transform_512_cpu")
    q, scales = _round_to_fp8(work.call["q"])
    keys, weights = indexer_cache(work.call["keys"]), work.call["weights"] * scales
    lengths = work.call["key_range"][:, 1].contiguous()
    table, longest = torch.arange(len(keys)).int().repeat(len(q), 1), int(lengths.max())
    slots, rows = (torch.empty(len(q), _TOP_K, dtype=torch.int32) for _ in range(2))

    def run() -> Tensor:
        scores = score(q, keys, weights, lengths, table, _PAGE_ROWS, longest)
        choose(scores, lengths, table, slots, _PAGE_ROWS, rows)
        return rows

    return Peer(run, require_same_choice)
