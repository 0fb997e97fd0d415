"""DeepSeek-V4: sliding, compressed-sparse and heavily compressed attention, and MTP."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ....models.deepseek_v4 import TINY_SETTINGS
from ....models.deepseek_v4.attention import skipped_modules
from ....models.deepseek_v4.chunks import chunk_size
from ....models.deepseek_v4.connections import FusedHead, run_layer
from ....models.deepseek_v4.decoder import COUNTS_PADDING
from ....models.deepseek_v4.fuse import fuse
from ....models.deepseek_v4.masks import has_compressors
from ....models.patching.call import Call
from ....models.patching.modules import can_skip
from ....models.patching.stand_in import stand_in_of
from ..family import Family, Forwards, Prefill
from ..pack import Pack
from ..tensor_parallel import Sharder
from .attention import SplitAttention
from .packed import PackedAttention


class DeepseekV4(Family):
    cannot_train = "the exchanges of DeepSeek-V4's attention have no backward pass"
    tiny_settings = TINY_SETTINGS
    packed_linears = (
        *("q_a_proj", "q_b_proj", "self_attn.kv_proj", "o_a_proj", "o_b_proj"),
        *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    )

    def cannot_skip_gaps(self, config: Any) -> str | None:
        return COUNTS_PADDING

    def chunk_size(self, call: Call, cp_size: int) -> int | None:
        return chunk_size(call, cp_size)

    def default_positions(self, decoder: Any, valid: Tensor, past: int) -> Tensor:
        if not has_compressors(decoder.config):
            return torch.arange(past, valid.shape[1], device=valid.device)[None]
        return (valid.cumsum(1)[:, past:] - 1).clamp_min(0)

    def bypassed(self, decoder: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        mixers = [layer.self_attn for layer in decoder.layers]
        skipped = [module for mixer in mixers for module in skipped_modules(mixer)]
        return [*decoder.layers, *mixers], skipped

    def mixers(self, decoder: Any, prefill: Prefill) -> Forwards:
        return _forwards(decoder, SplitAttention(decoder, prefill).forward)

    def packed_mixers(self, decoder: Any, pack: Pack, tp: ProcessGroup) -> Forwards:
        return _forwards(decoder, PackedAttention(decoder, pack, tp).forward)

    def shard_weights(self, model: Any, sharder: Sharder) -> None:
        sharder.require_divisible(
            model.config, "num_attention_heads", "o_groups", "moe_intermediate_size"
        )
        for layer in self.decoder(model).layers:
            shard_layer(layer, sharder)
        sharder.output_head(model)

    def patch(self, model: Any) -> None:
        fuse(model)

    def cached_values(self, config: Any, tp_size: int) -> float:
        widths = {
            "compressed_sparse_attention": config.head_dim + config.index_head_dim,
            "heavily_compressed_attention": config.head_dim,
        }
        kinds = (kind for kind in config.layer_types if kind in widths)
        return float(sum(widths[kind] / config.compress_rates[kind] for kind in kinds))


def _forwards(decoder: Any, attend: Callable[..., Any]) -> Forwards:
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for layer in decoder.layers:
        forwards[layer] = partial(run_layer, layer)
        forwards[layer.self_attn] = partial(attend, layer.self_attn)
    if not stand_in_of(head := decoder.hc_head) and can_skip(head, "DeepseekV4HyperHead"):
        forwards[head] = FusedHead(head, None)
    return forwards


def shard_layer(layer: Any, sharder: Sharder) -> None:
    """Shard heads and experts. The one KV head, the compressors and the router stay whole."""
    attention = layer.self_attn
    sharder.outputs(attention.q_b_proj)
    sharder.parameter(attention, "sinks", 0)
    sharder.outputs(attention.o_a_proj)
    sharder.inputs(attention.o_b_proj)
    sharder.sum_output(attention.o_b_proj)
    sharder.divide(attention, "num_heads", "num_key_value_groups")
    sharder.divide(attention.o_a_proj, "n_groups")
    sharder.later(_count_own_groups, attention)

    sharder.experts(layer.mlp.experts)
    sharder.gated_mlp(layer.mlp.shared_experts)
    sharder.sum_output(layer.mlp)


def _count_own_groups(attention: Any) -> None:
    # The stock forward reads its number of groups from the configuration, which layers share.
    attention.config = copy.copy(attention.config)
    attention.config.o_groups = attention.o_a_proj.n_groups


FAMILY = DeepseekV4()
