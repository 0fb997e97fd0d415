"""DeepSeek-V4: sliding, compressed-sparse and heavily compressed attention, and MTP."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....models.deepseek_v4 import TINY_SETTINGS
from ....models.deepseek_v4.attention import skipped_modules
from ....models.deepseek_v4.chunks import chunk_size
from ....models.deepseek_v4.connections import FusedHead, run_layer
from ....models.deepseek_v4.decoder import COUNTS_PADDING
from ....models.deepseek_v4.fuse import fuse
from ....models.deepseek_v4.masks import has_compressors
from ....models.patching.call import Call
from ....models.patching.chunks import can_cut, run_in_chunks
from ....models.patching.modules import can_skip
from ....models.patching.stand_in import stand_in_of
from ...replica import Replica
from ..family import Family, Forwards, Prefill
from ..tensor_parallel import Sharder
from .attention import SplitAttention


class DeepseekV4(Family):
    cannot_skip_gaps = COUNTS_PADDING
    tiny_settings = TINY_SETTINGS
    packed_linears = (
        *("q_a_proj", "q_b_proj", "self_attn.kv_proj", "o_a_proj", "o_b_proj"),
        *(f"shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    )

    def run_prefill(
        self, call: Call, replica: Replica, kept_rows: int, run: Callable[[Call], Any]
    ) -> Any:
        size = chunk_size(call, replica.cp.size())
        # One rank alone may have a hook.
        if size and replica.holds_on_all("the prompt can be cut", can_cut(call)):
            return run_in_chunks(call, size, run, kept_rows)
        return run(call)

    def default_positions(self, decoder: Any, valid: Tensor, past: int) -> Tensor:
        if not has_compressors(decoder.config):
            return torch.arange(past, valid.shape[1], device=valid.device)[None]
        return (valid.cumsum(1)[:, past:] - 1).clamp_min(0)

    def bypassed(self, decoder: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        mixers = [layer.self_attn for layer in decoder.layers]
        skipped = [module for mixer in mixers for module in skipped_modules(mixer)]
        return [*decoder.layers, *mixers], skipped

    def mixers(self, decoder: Any, prefill: Prefill) -> Forwards:
        attention = SplitAttention(decoder, prefill)
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for layer in decoder.layers:
            forwards[layer] = partial(run_layer, layer)
            forwards[layer.self_attn] = partial(attention.forward, layer.self_attn)
        if not stand_in_of(head := decoder.hc_head) and can_skip(head, "DeepseekV4HyperHead"):
            forwards[head] = FusedHead(head, None)
        return forwards

    def shard_weights(self, model: Any, sharder: Sharder) -> None:
        sharder.require_divisible(
            model.config, "num_attention_heads", "o_groups", "moe_intermediate_size"
        )
        for layer in model.model.layers:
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
