"""DeepSeek-V4: its attention on the sparse operators, `patch`, and multi-token prediction."""

from ..patching.classes import class_name

#: This release rewrote the compressors and their cache, so that they take padding and roll back.
OLDEST_TRANSFORMERS = "5.26"

_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
#: These shrink a model, and keep each kind of layer.
TINY_SETTINGS = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", *_RATES],
    "mlp_layer_types": ["moe"] * 3,
    "compress_rates": _RATES,
    # With few heads many index scores are exactly zero, and transformers breaks ties freely.
    "index_n_heads": 32,
    **dict.fromkeys(("num_attention_heads", "n_routed_experts"), 4),
    **dict.fromkeys(("o_groups", "num_experts_per_tok", "index_topk"), 2),
    **dict.fromkeys(("sliding_window", "o_lora_rank"), 8),
    **dict.fromkeys(("q_lora_rank", "moe_intermediate_size"), 16),
}


def is_decoder(module: object) -> bool:
    return class_name(module) == "DeepseekV4Model"
