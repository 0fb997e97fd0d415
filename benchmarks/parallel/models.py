"""The random models that context_parallel.py and the DeepSeek-V4 benchmarks measure."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config, Qwen3_5TextConfig

VOCABULARY = 1024

# Four layers of width 512, with V4's window, compression rates and hyper-connections.
_DEEPSEEK_SMALL = {
    "hidden_size": 512,
    "compress_ratios": [0, 4, 128, 4],
    "num_attention_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 64,
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}

# One layer of each kind at V4-Flash's hidden, KV and index-key widths, which are the defaults and
# are all that traffic depends on. Heads and experts are cut down to fit.
_DEEPSEEK_WIDE = {
    "compress_ratios": [0, 4, 128],
    "num_attention_heads": 1,
    "o_groups": 1,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "index_n_heads": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
}
# How many layers of each of those kinds V4-Flash has.
FLASH_LAYERS = (2, 21, 20)

# One period of Qwen3.5-0.8B's layers, three linear and one full, at its true widths.
_QWEN: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def qwen() -> Any:
    return _build(Qwen3_5TextConfig(vocab_size=VOCABULARY, **_QWEN))


def deepseek_small() -> Any:
    return _deepseek(_DEEPSEEK_SMALL)


def deepseek_narrow_indexer() -> Any:
    narrow = {"compress_ratios": [4, 4], "index_n_heads": 2, "index_head_dim": 16}
    return _deepseek(_DEEPSEEK_SMALL | narrow)


def deepseek_flash(expert_width: int = 2048) -> Any:
    """A layer of each ratio, at V4-Flash's widths, which are the defaults. It has 8 experts."""
    experts = {"n_routed_experts": 8, "moe_intermediate_size": expert_width}
    return _deepseek({"compress_ratios": [4, 128], **experts})


def deepseek_wide() -> Any:
    return _deepseek(_DEEPSEEK_WIDE)


def _deepseek(settings: dict[str, Any]) -> Any:
    layers = len(settings["compress_ratios"])
    settings = {**settings, "num_hidden_layers": layers, "num_hash_layers": 0}
    return _build(DeepseekV4Config(vocab_size=VOCABULARY, **settings))


def _build(config: Any) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model.eval().requires_grad_(False)
