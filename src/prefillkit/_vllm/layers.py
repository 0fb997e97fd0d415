"""vLLM's linear-attention layer on the fused operators: the classes that a built one is given."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder

from ..ops.gated_norm import gated_norm
from . import batch


class CpuLayer(QwenGatedDeltaNetAttention):  # type: ignore[misc]
    """All between the projections is one operator, which the compiler leaves whole."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        qkvz, _ = self.in_proj_qkvz(hidden_states)
        ba, _ = self.in_proj_ba(hidden_states)
        width = self.value_dim // self.tp_size
        gated = torch.ops.vllm.prefillkit_mix(qkvz, ba, self.prefix, width)
        output: Tensor = self.out_proj(gated)[0]
        return output

    def get_attn_backend(self) -> type:
        return _Backend


class CudaLayer(QwenGatedDeltaNetAttention):  # type: ignore[misc]
    """vLLM calls this step from an operator of its own, and has a fused norm to follow it."""

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if (step := _step(self.prefix)) is not None:
            core_attn_out.copy_(batch.run(self, self.kv_cache, step, batch.Tokens(mixed_qkv, a, b)))


def _step(prefix: str) -> Any:
    """The layer's metadata. There is none while the engine warms up."""
    by_layer = get_forward_context().attn_metadata
    step = by_layer.get(prefix) if isinstance(by_layer, dict) else None
    return step if step is not None and step.num_actual_tokens else None


def _mix(qkvz: Tensor, ba: Tensor, prefix: str, width: int) -> Tensor:
    if (step := _step(prefix)) is None:
        return _allocate(qkvz, ba, prefix, width).zero_()
    layer = get_forward_context().no_compile_layers[prefix]
    if layer.gqa_interleaved_layout:
        *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
        mixed = torch.cat([part.flatten(1) for part in qkv], dim=1)
    else:
        mixed, z, (b, a) = qkvz[:, :-width], qkvz[:, -width:], ba.chunk(2, dim=1)
    heads = batch.run(layer, layer.kv_cache, step, batch.Tokens(mixed, a, b)).flatten(0, 1)
    norm = layer.norm
    return gated_norm(heads, norm.weight, z.reshape(heads.shape), norm.eps, 0.0).view(-1, width)


def _allocate(qkvz: Tensor, ba: Tensor, prefix: str, width: int) -> Tensor:
    return qkvz.new_empty(qkvz.shape[0], width)


direct_register_custom_op("prefillkit_mix", _mix, fake_impl=_allocate, dispatch_key="CPU")


class _Builder(GDNAttentionMetadataBuilder):  # type: ignore[misc]
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        step = super().build(common_prefix_len, common_attn_metadata, *args, **kwargs)
        if step.num_spec_decodes:
            self._clear_new_slots(common_attn_metadata, step)
        return step

    def _clear_new_slots(self, common: Any, step: Any) -> None:
        """A prompt of one token can arrive padded with drafts, and so be taken to have a state.

        Its slot still holds what an earlier request left there.
        """
        is_new = common.compute_num_computed_tokens()[step.spec_sequence_masks_cpu] == 0
        for slot in step.spec_state_indices_tensor[: len(is_new), 0][is_new].tolist():
            for name in self.layer_names:
                for pool in self.compilation_config.static_forward_context[name].kv_cache:
                    pool[slot].zero_()


class _Backend(GDNAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_builder_cls() -> type:
        return _Builder
