"""A small random checkpoint in DeepSeek's format, and the stock model that holds its values."""

import functools
import json
import re

import torch
from safetensors.torch import save_file

from tests.distributed.deepseek import build, build_draft
from tests.models.deepseek_v4.test_checkpoint import checkpoint_of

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


def _experts(module, prefix, kind):
    stored = {}
    for i, (gate_up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
        for matrix, weight in zip(("w1", "w3", "w2"), (*gate_up.chunk(2), down), strict=True):
            is_wide = kind == "fp8" or (i, matrix) == (1, "w3")
            pair = quantized(weight, kind, torch.float32 if is_wide else torch.float8_e8m0fnu)
            name = f"{prefix}.ffn.experts.{i}.{matrix}"
            stored[f"{name}.weight"], stored[f"{name}.scale"] = pair
    return stored


@functools.cache
def packed(kind="fp4"):
    """The stock model, its draft, and their tensors under DeepSeek's names."""
    model, stored = build(**WIDTHS), {}
    draft = build_draft(model)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            continue
        for ours, theirs in RENAMED.items():
            name = name.replace(ours, theirs)
        stored[name] = tensor
        if IN_FP8.search(name):
            pair = quantized(tensor, "fp8", torch.float8_e8m0fnu)
            stored[name], stored[name.replace(".weight", ".scale")] = pair
    for index, layer in enumerate(model.model.layers):
        stored |= _experts(layer.mlp.experts, f"layers.{index}", kind)
    experts = _experts(draft.layers[0].mlp.experts, "mtp.0", kind)
    return model, draft, stored | checkpoint_of(draft) | experts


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
