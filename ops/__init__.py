"""Fused operators. `prefillkit.ops.reference` has each one in plain torch."""

from . import reference
from .causal_attention import causal_attention
from .conv1d_qkv import causal_conv1d_qkv
from .gated_delta import chunk_gated_delta_rule, gated_delta_rule_update
from .index_topk import index_topk
from .sparse_attention import sparse_attention
from .transpose_quant import fused_transpose_split_quant

__all__ = [
    "causal_attention",
    "causal_conv1d_qkv",
    "chunk_gated_delta_rule",
    "fused_transpose_split_quant",
    "gated_delta_rule_update",
    "index_topk",
    "reference",
    "sparse_attention",
]
