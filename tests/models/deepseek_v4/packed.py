"""A small random checkpoint in DeepSeek's format, and the stock model that holds its values."""

import functools

import torch

from ci.gpu.packed_checkpoint import IN_FP8, quantized, save, under_deepseeks_names
from tests.distributed.deepseek import build, build_draft

# Two TP ranks cut on the borders of blocks and four do not. The hidden size ends within a block.
WIDTHS = {
    "hidden_size": 160,
    "head_dim": 32,
    "o_lora_rank": 128,
    "moe_intermediate_size": 256,
    "n_routed_experts": 6,
    "initializer_range": 0.05,
}


def _of_draft(draft):
    stored = under_deepseeks_names(draft)
    return {f"mtp.0.{name.removeprefix('layers.0.')}": stored[name] for name in stored}


def checkpoint_of(draft):
    return {name: tensor.clone() for name, tensor in _of_draft(draft).items()}


@functools.cache
def packed(kind="fp4"):
    """The stock model, its draft, and their tensors under DeepSeek's names."""
    model = build(**WIDTHS)
    draft = build_draft(model)
    stored = under_deepseeks_names(model) | _of_draft(draft)
    for name, weight in list(stored.items()):
        if ".experts." in name:
            is_wide = kind == "fp8" or ".experts.1.w3." in name
            pair = quantized(weight, kind, torch.float32 if is_wide else torch.float8_e8m0fnu)
        elif IN_FP8.search(name) and not name.startswith("mtp."):
            pair = quantized(weight, "fp8", torch.float8_e8m0fnu)
        else:
            continue
        stored[name], stored[name.replace(".weight", ".scale")] = pair
    return model, draft, stored


def shard_of(name):
    if name.startswith("mtp."):
        return "mtp.safetensors"
    return "expert-5.safetensors" if ".experts.5." in name else "rest.safetensors"


def write(folder, kind="fp4", changes=None, **settings):
    """`changes` replaces tensors, or with None leaves them out."""
    model, _, stored = packed(kind)
    stored = {name: t for name, t in (stored | (changes or {})).items() if t is not None}
    config = model.config.to_dict() | {"dtype": "float32", "expert_dtype": kind}
    save(folder, stored, config, shard_of, **settings)
    return folder
