"""Patched models as the regression gate's workloads. They are narrow, so that Python's share of
their time is large. Both sides run this file, so it uses only the previous release's names."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any

import torch

import prefillkit

_SHARED = {"vocab_size": 256, "hidden_size": 256, "num_attention_heads": 4, "head_dim": 64}
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "intermediate_size": 512,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        **{"q_lora_rank": 64, "o_lora_rank": 32, "o_groups": 2},
        **{"index_n_heads": 4, "index_head_dim": 32, "index_topk": 16},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        "num_hash_layers": 0,
    },
}
_TOKENS, _TRAINED_TOKENS, _DECODE_STEPS = 256, 64, 4
MODELS = [f"{family}/{step}" for family in _FAMILIES for step in ("prefill", "decode", "training")]


@cache
def _patched(family: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SHARED, **_FAMILIES[family])
    return prefillkit.patch(AutoModelForCausalLM.from_config(config))  # type: ignore[no-untyped-call]


def model_call(name: str) -> Callable[[], Any]:
    family, step = name.split("/")
    model = _patched(family).train(step == "training")
    prompt = torch.arange(_TOKENS)[None] * 7 % _SHARED["vocab_size"]

    @torch.no_grad()
    def prefill() -> Any:
        return model(prompt, use_cache=True)

    def train() -> Any:
        model.zero_grad()
        tokens = prompt[:, :_TRAINED_TOKENS]
        (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
        return loss.detach()

    if step != "decode":
        return train if step == "training" else lambda: prefill().logits
    # transformers renamed it.
    keyword = "cache" if "cache" in (output := prefill()) else "past_key_values"

    @torch.no_grad()
    def decode() -> Any:
        held = {keyword: deepcopy(output[keyword])}
        return [model(prompt[:, [n]], **held).logits for n in range(_DECODE_STEPS)]

    return decode
