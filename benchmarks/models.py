"""The random models that the groups measure, and the steps that they take."""

from typing import Any

import peft
import torch
from torch import Tensor
from transformers import DeepseekV4Config

from prefillkit.bench.model.source import Source
from prefillkit.bench.model.weights import randomize
from prefillkit.bench.timing import Call
from prefillkit.models.caches import CACHE_KEYWORD
from prefillkit.models.checkpoints.config import empty_model

from .figures import CONFIGS

#: Small, because the real output head is shared among all the layers.
VOCABULARY = 4096

# Four layers of width 512, with V4's window, compression rates and hyper-connections.
DEEPSEEK_SMALL = {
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
DEEPSEEK_WIDE = {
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


def qwen(dtype: str = "bfloat16") -> Any:
    """Four layers at the 0.8B's widths."""
    return Source(str(CONFIGS / "0.8B.json"), dtype=dtype).load()


def empty_deepseek(settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """transformers' defaults are Flash's widths."""
    layers = len(settings["compress_ratios"])
    settings = settings | {"num_hidden_layers": layers, "num_hash_layers": 0}
    config = DeepseekV4Config(vocab_size=VOCABULARY, **settings)
    return empty_model("DeepseekV4ForCausalLM", config, dtype)


def deepseek(settings: dict[str, Any] = DEEPSEEK_SMALL) -> Any:
    return randomize(empty_deepseek(settings, torch.float32))


def with_lora(model: Any) -> Any:
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def prompt(tokens: int, rows: int = 1) -> Tensor:
    """The same on every rank."""
    return torch.randint(VOCABULARY, (rows, tokens), generator=torch.Generator().manual_seed(0))


def loss(model: Any, ids: Tensor) -> Any:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def train(model: Any, ids: Tensor) -> None:
    model.train().zero_grad()
    loss(model, ids).backward()


@torch.no_grad()
def forward(model: Any, ids: Tensor, **options: Any) -> Any:
    """The cache, if there is one."""
    return model(ids, logits_to_keep=1, **options).get(CACHE_KEYWORD)


def decoder(model: Any, ids: Tensor) -> Call:
    """Each call is a step after this prompt, on another token."""
    cache = {CACHE_KEYWORD: forward(model, ids)}
    return lambda: forward(model, torch.randint(VOCABULARY, (len(ids), 1)), **cache)
