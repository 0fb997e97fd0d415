"""Qwen3.5 and its relatives: gated delta layers, with a full-attention layer among every few."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import Cache

from ....models.patching.call import Call
from ....models.patching.classes import class_name
from ....models.patching.layout import Layout
from ....models.patching.stand_in import Forward, inner_forward
from ....models.qwen3_5.chunks import chunk_size
from ....models.qwen3_5.classes import is_mixer
from ....models.qwen3_5.decoder import FusedDecoder
from ....models.qwen3_5.fuse import fuse
from ....models.qwen3_5.linear_attention import FusedForward
from ....models.qwen3_5.mixer import check_supported
from ..comparison import records_past
from ..family import Family, Forwards, Prefill, replaced_forwards
from ..pack import Pack
from ..tensor_parallel import Sharder
from .full_attention import SplitFullAttention
from .linear_attention import SplitLinearAttention
from .packed import PackedFullAttention, PackedLinearAttention
from .relay import RelayedLinearAttention, can_relay

_TINY_SETTINGS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("num_attention_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "intermediate_size"), 16),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
}


class Qwen3_5(Family):
    # A gathered input would have every rank run the whole recurrence.
    exchanges = ("boundary",)
    tiny_settings = _TINY_SETTINGS

    def check(self, model: Any) -> None:
        for mixer in filter(is_mixer, _mixers(self.decoder(model))):
            check_supported(mixer)

    def cannot_skip_gaps(self, config: Any) -> str | None:
        return "a sliding window" if "sliding_attention" in config.layer_types else None

    def chunk_size(self, call: Call, cp_size: int) -> int | None:
        # A rank gathers every piece's summary for each chunk, so among many it takes longer ones.
        return chunk_size(call, cp_size * -(-cp_size // 4))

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
        return [*decoder.layers, *_mixers(decoder)], []

    def mixers(self, decoder: Any, prefill: Prefill) -> Forwards:
        kinds, full = decoder.config.layer_types, SplitFullAttention(prefill)
        if can_relay(prefill, kinds):
            return _forwards(decoder, RelayedLinearAttention(prefill, kinds), full)
        return _forwards(decoder, SplitLinearAttention(prefill), full)

    def packed_mixers(self, decoder: Any, pack: Pack, tp: ProcessGroup) -> Forwards:
        return _forwards(decoder, PackedLinearAttention(pack), PackedFullAttention(pack))

    def shard_weights(self, model: Any, sharder: Sharder) -> None:
        decoder = self.decoder(model)
        config = decoder.config
        if sharder.size > 1 and class_name(decoder).startswith("Olmo"):
            raise ValueError(
                "TP cannot shard OlmoHybrid, as the norms of its queries and keys span all the "
                "heads: use CP and DP"
            )
        if sharder.size % config.num_key_value_heads:
            sharder.require_divisible(config, "num_key_value_heads")
        sharder.require_divisible(config, "num_attention_heads", "linear_num_key_heads")
        for layer, mixer in zip(decoder.layers, _mixers(decoder), strict=True):
            if is_mixer(mixer):
                _shard_linear_attention(mixer, sharder)
            else:
                _shard_full_attention(mixer, config, sharder)
            _shard_mlp(layer.mlp, config, sharder)
        sharder.output_head(model)

    def patch(self, model: Any) -> None:
        fuse(model)

    def cached_values(self, config: Any, tp_size: int) -> float:
        heads = max(config.num_key_value_heads // tp_size, 1)
        return float(2 * config.layer_types.count("full_attention") * heads * config.head_dim)


def _mixers(decoder: Any) -> list[Any]:
    """One for each layer. A layer that another library has wrapped may show none."""
    names = ("linear_attn", "self_attn")
    return [getattr(layer, n) for layer in decoder.layers for n in names if hasattr(layer, n)]


def _forwards(decoder: Any, linear: Any, full: Any) -> Forwards:
    return {m: partial((linear if is_mixer(m) else full).forward, m) for m in _mixers(decoder)}


def _shard_mlp(mlp: Any, config: Any, sharder: Sharder) -> None:
    if hasattr(mlp, "experts"):
        sharder.require_divisible(
            config, "moe_intermediate_size", "shared_expert_intermediate_size"
        )
        sharder.experts(mlp.experts)
        sharder.gated_mlp(mlp.shared_expert)
    else:
        sharder.require_divisible(config, "intermediate_size")
        sharder.gated_mlp(mlp)
    sharder.sum_output(mlp)


def _shard_full_attention(attention: Any, config: Any, sharder: Sharder) -> None:
    """With more ranks than KV heads, neighbours hold the same one and divide its queries."""
    shares = min(config.num_key_value_heads, sharder.size)
    sharder.outputs(attention.q_proj)
    for projection in (attention.k_proj, attention.v_proj):
        sharder.outputs(projection, shares=shares)
    sharder.divide(attention, "num_key_value_groups", by=sharder.size // shares)
    sharder.inputs(attention.o_proj)
    sharder.sum_output(attention.o_proj)


def _shard_linear_attention(mixer: Any, sharder: Sharder) -> None:
    qkv = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
    if hasattr(mixer, "in_proj_qkv"):
        sharder.outputs(mixer.in_proj_qkv, qkv)
        by_head = [mixer.in_proj_z, mixer.in_proj_b, mixer.in_proj_a]
    else:
        by_head = [mixer.in_proj_qkvz, mixer.in_proj_ba]
    sharder.parameter(mixer.conv1d, "weight", 0, qkv)
    for projection in by_head:
        sharder.outputs(projection)
    for name in ("dt_bias", "A_log"):
        sharder.parameter(mixer, name, 0)
    sharder.inputs(mixer.out_proj)
    sharder.sum_output(mixer)
    sharder.divide(mixer, "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
    sharder.divide(mixer.conv1d, "in_channels", "out_channels", "groups")


FAMILY = Qwen3_5()
