"""Full attention on vLLM's pages, as its CPU backend with two methods changed.

vLLM's kernel keeps a page's keys transposed and ours does not, so ours also writes the pages.
"""

import copy
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from .. import ops
from ..ops.runtime.library.amx import torch_is_faster_in_bf16
from .policy import INT8
from .probes import random, require_close

NAME = "attention"


class _Pages:
    """Views of a [pages, Hkv, page size, 2 D] cache, which a decode step has no time to make."""

    def __init__(self, cache: Tensor) -> None:
        self.cache, self._size = cache, cache.shape[2]
        halves = cache.view(*cache.shape[:2], 2, self._size, -1).permute(2, 0, 3, 1, 4)
        #: [pages, page size, Hkv, D]
        self.keys, self.values = halves.unbind()
        self._key_bytes, self._value_bytes = _bytes(halves)

    def write(self, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
        """In NumPy, whose calls cost less than torch's, and which copies whole rows."""
        # Padding is -1, and goes to page 0, which no sequence owns.
        slots = np.maximum(slot_mapping.numpy(), 0)
        places = np.divmod(slots, self._size)
        self._key_bytes[places] = _bytes(key)[: len(slots)]
        self._value_bytes[places] = _bytes(value)[: len(slots)]


def _bytes(tensor: Tensor) -> Any:
    return tensor.view(torch.uint8).numpy()


class Impl(CPUAttentionBackendImpl):  # type: ignore[misc]
    #: The registry serves every model in the process, and drafts too.
    is_ours = is_int8 = False
    _pages: _Pages | None = None

    def _pages_of(self, cache: Tensor) -> _Pages:
        if self._pages is None or self._pages.cache is not cache:
            self._pages = _Pages(cache)
        return self._pages

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.is_ours:
            self._pages_of(kv_cache).write(key, value, slot_mapping)
        else:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **others: Any,
    ) -> Any:
        step = attn_metadata
        if not self.is_ours or step is None:
            return super().forward(layer, query, key, value, kv_cache, step, output, **others)
        if step.causal is not True or any(each is not None for each in others.values()):
            raise NotImplementedError(f"prefillkit's attention is causal, and takes no {[*others]}")
        pages, ends = self._pages_of(kv_cache), accumulate(step.seq_lens.tolist(), initial=0)
        heads = ops.causal_attention(
            query.unsqueeze(0),
            pages.keys,
            pages.values,
            scale=self.scale,
            cu_seqlens_q=step.query_start_loc,
            cu_seqlens_k=torch.from_numpy(np.fromiter(ends, np.int64)),
            page_table=step.block_table,
            int8=self.is_int8,
        )
        return output.copy_(heads[0])


class Backend(CPUAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type:
        return Impl


def register() -> None:
    if not AttentionBackendEnum.CPU_ATTN.is_overridden():
        register_backend(AttentionBackendEnum.CPU_ATTN, f"{__name__}.Backend")


def find(model: nn.Module, config: Any) -> list[Any]:
    dtype = config.model_config.dtype
    # With AMX, vLLM's own kernel uses it.
    if dtype == torch.bfloat16 and torch_is_faster_in_bf16():
        return []
    layers: list[Any] = [m for m in model.modules() if type(getattr(m, "impl", None)) is Impl]
    return [layer for layer in layers if _is_plain(layer.impl, dtype)]


def _is_plain(impl: Any, dtype: torch.dtype) -> bool:
    return (
        impl.attn_type == "decoder"
        and impl.kv_cache_dtype in ("auto", str(dtype).removeprefix("torch."))
        and impl.alibi_slopes is impl.sinks is impl.kv_sharing_target_layer_name is None
        and (impl.sliding_window, impl.logits_soft_cap) == (-1, 0)
    )


def install(layer: Any, config: Any) -> None:
    layer.impl.is_ours, layer.impl.is_int8 = True, config.model_config.quantization == INT8


def check(layer: Any, config: Any, compares: bool) -> None:
    """A decode, and a prefill that resumes and crosses into a second page."""
    dtype, heads, size = config.model_config.dtype, layer.num_kv_heads, layer.head_size
    bounds = torch.tensor([0, 1, 31], dtype=torch.int32)
    slots = torch.tensor([*range(64, 69), *range(96, 128), *range(32, 40)])
    common = CommonAttentionMetadata(
        query_start_loc=bounds,
        query_start_loc_cpu=bounds,
        seq_lens=torch.tensor([5, 40], dtype=torch.int32),
        num_reqs=2,
        num_actual_tokens=31,
        max_query_len=30,
        max_seq_len=40,
        block_table_tensor=torch.tensor([[2, 0], [3, 1]], dtype=torch.int32),
        slot_mapping=slots,
    )
    # The class of this changes its name between releases.
    spec = SimpleNamespace(block_size=32, num_kv_heads=heads, head_size=size, dtype=dtype)
    builder = Backend.get_builder_cls()(spec, [layer.layer_name], config, torch.device("cpu"))
    step = builder.build(0, common)
    query = random(31, layer.num_heads, size, dtype=dtype)
    key, value = random(2, len(slots), heads, size, dtype=dtype)

    def attend(is_ours: bool) -> Any:
        impl, cache = copy.copy(layer.impl), key.new_zeros(4, heads, 32, 2 * size)
        impl.is_ours = is_ours
        impl.do_kv_cache_update(layer, key, value, cache, slots)
        return impl.forward(layer, query, key, value, cache, step, torch.zeros_like(query))

    ours = attend(is_ours=True)
    if compares:
        require_close(ours, attend(is_ours=False))
