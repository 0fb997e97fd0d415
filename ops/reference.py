"""Each operator in plain torch, under the same name and signature.

They compute in float64 when given float64, and otherwise in float32. They check no arguments.
"""

from .causal_attention.reference import causal_attention
from .conv1d_qkv.reference import causal_conv1d_qkv
from .gated_delta.reference import chunk_gated_delta_rule, gated_delta_rule_update
from .index_topk.reference import index_topk
from .sparse_attention.reference import sparse_attention
from .transpose_quant.reference import fused_transpose_split_quant

__all__ = [
    "causal_attention",
    "causal_conv1d_qkv",
    "chunk_gated_delta_rule",
    "fused_transpose_split_quant",
    "gated_delta_rule_update",
    "index_topk",
    "sparse_attention",
]
