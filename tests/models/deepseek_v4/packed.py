"""A small random checkpoint in DeepSeek's format, and the stock model that holds its values."""

import functools
import json
import re

import torch
from safetensors.torch import save_file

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
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
IN_FP8 = re.compile(r"(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w.)\.weight")
#: transformers' names, and DeepSeek-V4-Flash's in their place.
RENAMED = {
    "model.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    "hc_head.hc": "hc_head",
    "self_attn": "attn",
    "mlp": "ffn",
    "attn_hc.": "hc_attn_",
    "ffn_hc.": "hc_ffn_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer": "indexer",
    "compressor.indexer": "indexer.compressor",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "e_score_correction_bias": "bias",
    **{f"{ours}_proj": f"w{ours}" for ours in ("q_a", "q_b", "kv", "o_a", "o_b")},
    **{"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
}


def quantized(weight, kind, scale_dtype):
    """Random codes and scales, whose values overwrite the weight."""
    rows, columns = weight.shape
    if kind == "fp4":
        nibbles = torch.randint(16, (rows, columns), dtype=torch.uint8)
        codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)
        values, (height, width), power = E2M1[nibbles.long()], (1, 32), -7
    else:
        codes = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        values, (height, width), power = codes.float(), (128, 128), -5
    exponents = power + 2 * torch.rand(-(-rows // height), -(-columns // width)) - 1
    scales = (2**exponents).to(scale_dtype)
    weight.copy_(values * scales.float().kron(torch.ones(height, width))[:rows, :columns])
    return codes, scales


def under_deepseeks_names(module):
    """Views of its tensors, with each routed expert's matrices apart."""
    stored = {}
    for name, tensor in module.state_dict().items():
        name, _, stack = name.partition(".experts.")
        for ours, theirs in RENAMED.items():
            name = name.replace(ours, theirs)
        if not stack:
            stored[name] = tensor
            continue
        matrices = ("w2",) if stack == "down_proj" else ("w1", "w3")
        for number, expert in enumerate(tensor):
            for matrix, weight in zip(matrices, expert.chunk(len(matrices)), strict=True):
                stored[f"{name}.experts.{number}.{matrix}.weight"] = weight
    return stored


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
    folder.mkdir(parents=True, exist_ok=True)
    places = {name: shard_of(name) for name in stored}
    for shard in set(places.values()):
        save_file({name: t for name, t in stored.items() if places[name] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    own = {"dtype": "float32", "expert_dtype": kind, "quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | own | settings))
    return folder
