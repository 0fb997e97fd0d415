"""Qwen3.5 and Qwen3.5-MoE: gated delta layers, with a full-attention layer among every few."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from ....models.patching.call import Call
from ....models.patching.layout import Layout
from ....models.patching.stand_in import Forward, inner_forward
from ....models.qwen3_5.classes import is_mixer
from ....models.qwen3_5.decoder import FusedDecoder
from ....models.qwen3_5.fuse import fuse
from ....models.qwen3_5.linear_attention import FusedForward
from ....models.qwen3_5.mixer import check_supported
from ..comparison import records_past
from ..family import Family, Forwards, Prefill, replaced_forwards
from ..tensor_parallel import Sharder
from .full_attention import SplitFullAttention
from .linear_attention import SplitLinearAttention

_TINY_SETTINGS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("num_attention_heads", "linear_num_value_heads", "num_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "intermediate_size"), 16),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
}


class Qwen3_5(Family):
    # A gathered input would have every rank run the whole recurrence.
    exchanges = ("boundary",)
    tiny_settings = _TINY_SETTINGS

    def decoder(self, model: Any) -> Any:
        # A multimodal model merges its images into the embeddings first, on every rank.
        return getattr(model.model, "language_model", model.model)

    def check(self, model: Any) -> None:
        for layer in self.decoder(model).layers:
            if layer.block_type == "linear_attention":
                check_supported(layer.linear_attn)

    def can_fill(self, cache: Cache) -> bool:
        # Rolling back needs the state after each of the last tokens, and summaries skip those.
        return not records_past(cache)

    def default_positions(self, decoder: Any, valid: Tensor, past: int) -> Tensor:
        return Layout(valid).positions()[:, past:]

    def run_padded(self, call: Call, layout: Layout, forward: Forward) -> Any:
        if not call.has_prepared_mask and not layout.late_padding().any():
            return forward.stock(**call.given)
        # The stock layers would let it into their states.
        mixers = filter(is_mixer, call.decoder.modules())
        with replaced_forwards({each: FusedForward(each, inner_forward(each)) for each in mixers}):
            return FusedDecoder(call.decoder, forward.previous)(**call.given)

    def bypassed(self, decoder: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        names = ("linear_attn", "self_attn")
        mixers = [getattr(layer, n) for layer in decoder.layers for n in names if hasattr(layer, n)]
        return [*decoder.layers, *mixers], []

    def mixers(self, decoder: Any, prefill: Prefill) -> Forwards:
        linear, full = SplitLinearAttention(prefill), SplitFullAttention(prefill)
        forwards: dict[Any, Any] = {}
        for layer in decoder.layers:
            if layer.block_type == "linear_attention":
                forwards[layer.linear_attn] = partial(linear.forward, layer.linear_attn)
            else:
                forwards[layer.self_attn] = partial(full.forward, layer.self_attn)
        return forwards

    def shard_weights(self, model: Any, sharder: Sharder) -> None:
        decoder = self.decoder(model)
        has_experts = hasattr(decoder.layers[0].mlp, "experts")
        heads = ("num_key_value_heads", "linear_num_key_heads")
        expert_widths = ("moe_intermediate_size", "shared_expert_intermediate_size")
        widths = expert_widths if has_experts else ("intermediate_size",)
        sharder.require_divisible(decoder.config, *heads, *widths)
        for layer in decoder.layers:
            if layer.block_type == "linear_attention":
                _shard_linear_attention(layer.linear_attn, sharder)
            else:
                _shard_full_attention(layer.self_attn, sharder)
            if has_experts:
                sharder.experts(layer.mlp.experts)
            sharder.gated_mlp(layer.mlp.shared_expert if has_experts else layer.mlp)
            sharder.sum_output(layer.mlp)
        sharder.output_head(model)

    def patch(self, model: Any) -> None:
        fuse(model)

    def cached_values(self, config: Any, tp_size: int) -> float:
        heads = config.layer_types.count("full_attention") * config.num_key_value_heads // tp_size
        return float(2 * heads * config.head_dim)


def _shard_full_attention(attention: Any, sharder: Sharder) -> None:
    sharder.require_stock(attention)
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        sharder.outputs(projection)
    sharder.inputs(attention.o_proj)
    sharder.sum_output(attention.o_proj)


def _shard_linear_attention(mixer: Any, sharder: Sharder) -> None:
    qkv = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    sharder.outputs(mixer.in_proj_qkv, qkv)
    sharder.parameter(mixer.conv1d, "weight", 0, qkv)
    for projection in (mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a):
        sharder.outputs(projection)
    for name in ("dt_bias", "A_log"):
        sharder.parameter(mixer, name, 0)
    sharder.inputs(mixer.out_proj)
    sharder.sum_output(mixer)
    sharder.divide(mixer, "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
    sharder.divide(mixer.conv1d, "in_channels", "out_channels", "groups")


FAMILY = Qwen3_5()
