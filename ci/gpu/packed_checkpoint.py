"""Writing a DeepSeek-V4 in DeepSeek's own format, with random FP4 and FP8 weights."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
IN_FP8 = re.compile(r"(attn\.(wq_a|wkv|wo_a|wo_b)|wq_b|shared_experts\.w.)\.weight")
#: transformers' names, and DeepSeek-V4-Flash's in their place.
_RENAMED = {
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


def quantized(weight: Tensor, kind: str, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Random codes and scales, whose values overwrite the weight."""
    rows, columns = weight.shape
    if kind == "fp4":
        nibbles = torch.randint(16, (rows, columns), dtype=torch.uint8)
        codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int8)
        values, (height, width), power = _E2M1[nibbles.long()], (1, 32), -7
    else:
        codes = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        values, (height, width), power = codes.float(), (128, 128), -5
    exponents = power + 2 * torch.rand(-(-rows // height), -(-columns // width)) - 1
    scales = (2**exponents).to(scale_dtype)
    weight.copy_(values * scales.float().kron(torch.ones(height, width))[:rows, :columns])
    return codes, scales


def under_deepseeks_names(module: nn.Module) -> dict[str, Tensor]:
    """Views of its tensors, with each routed expert's matrices apart."""
    stored = {}
    for name, tensor in module.state_dict().items():
        name, _, stack = name.partition(".experts.")
        for ours, theirs in _RENAMED.items():
            name = name.replace(ours, theirs)
        if not stack:
            stored[name] = tensor
            continue
        matrices = ("w2",) if stack == "down_proj" else ("w1", "w3")
        for number, expert in enumerate(tensor):
            for matrix, weight in zip(matrices, expert.chunk(len(matrices)), strict=True):
                stored[f"{name}.experts.{number}.{matrix}.weight"] = weight
    return stored


def save(
    folder: Path,
    stored: dict[str, Tensor],
    config: dict[str, Any],
    shard_of: Callable[[str], str] = lambda _: "all.safetensors",
    **overrides: Any,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    places = {name: shard_of(name) for name in stored}
    for shard in set(places.values()):
        save_file({name: t for name, t in stored.items() if places[name] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = config | {"quantization_config": scheme} | overrides
    (folder / "config.json").write_text(json.dumps(config))
