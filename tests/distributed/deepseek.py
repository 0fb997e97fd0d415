"""A small DeepSeek-V4 with every kind of layer, and ways to compare two runs of it."""

import functools
from collections import Counter
from unittest import mock

import pytest
import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

from prefillkit import distributed
from prefillkit.distributed import parallelize
from tests.distributed.families import LACKS_DEEPSEEK, REASON
from tests.distributed.world import mesh

if LACKS_DEEPSEEK:
    pytest.skip(REASON, allow_module_level=True)

SLIDING = "sliding_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
VOCABULARY = 96

_CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SPARSE, HEAVY],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {SPARSE: 4, HEAVY: 16},
    "sliding_window": 8,
    "num_attention_heads": 8,
    "head_dim": 16,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 24,
    "o_groups": 4,
    "o_lora_rank": 8,
    # With this many heads, an index score is all but never exactly zero, so there are no ties.
    "index_n_heads": 32,
    "index_head_dim": 8,
    "index_topk": 3,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "hc_sinkhorn_iters": 2,
    "initializer_range": 0.15,
    "eos_token_id": None,
}
_DYNAMIC = {
    "rope_type": "dynamic",
    "factor": 4.0,
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.25,
}
DYNAMIC_ROPE = {
    "rope_parameters": {"main": _DYNAMIC, "compress": dict(_DYNAMIC)},
    "max_position_embeddings": 16,
}


def build(dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    model = DeepseekV4ForCausalLM(DeepseekV4Config(**{**_CONFIG, **overrides}))
    randomize_constants(model)
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules_strict):
            parameter.data = parameter.data.to(dtype)
    return model.eval().requires_grad_(False)


@torch.no_grad()
def randomize_constants(module):
    """These start as zeros or ones, which would hide a mix-up."""
    for name, tensor in module.state_dict().items():
        if name.endswith(("sinks", "bias", "base")):
            tensor.normal_(0, 0.5)
        elif name.endswith(("norm.weight", "scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])


stock = functools.cache(build)


def kernel_calls(work):
    with torch.profiler.profile() as profile:
        work()
    return Counter(event.name.removeprefix("prefillkit::_") for event in profile.events())


@functools.cache
def parallel(dp=1, cp=None, split="contiguous", exchange="boundary", **overrides):
    return parallelize(build(**overrides), mesh(dp, cp), split=split, exchange=exchange)


def build_draft(model):
    torch.manual_seed(1)
    draft = distributed.MtpDraft(model)
    randomize_constants(draft)
    return draft


@functools.cache
def parallel_pair(dp=1, cp=None, split="contiguous", exchange="boundary", **overrides):
    model = build(**overrides)
    draft = build_draft(model)
    return parallelize(model, mesh(dp, cp), split=split, exchange=exchange), draft


def lower_row_ties():
    """Within this, stock breaks the indexer's ties as the operator does."""
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

    stable = functools.partial(modeling.select_topk_indices, deterministic=True)
    return mock.patch.object(modeling, "select_topk_indices", stable)


def cache_state(cache, mask):
    """Everything in a cache that a later step can read."""
    state = {}
    for index, layer in enumerate(cache.layers):
        state[f"{index}.length"] = layer.get_seq_length()
        state[f"{index}.keys"] = layer.keys.clone()
        state[f"{index}.values"] = layer.values.clone()
        for name, entries in getattr(layer, "compressed_states", {}).items():
            rate = _CONFIG["compress_rates"][_CONFIG["layer_types"][index]]
            finished = torch.arange(entries.shape[1]) < mask.sum(1, keepdim=True) // rate
            state[f"{index}.{name}.entries"] = entries * finished[..., None]
            state[f"{index}.{name}.tail"] = layer.compression_tails[name].clone()
    return state
