"""The models that are counted, on meta. They have their true widths, and each kind of layer."""

import copy
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn

import prefillkit
from prefillkit.models.linear.experts import WholeExperts, stacked_experts
from prefillkit.models.linear.packed import BLOCKS, FP4, FP8, Format, pack_linear

FP4_BLOCKS, FP8_BLOCKS = (Format(codes, torch.uint8, BLOCKS[codes]) for codes in (FP4, FP8))
PACKED = "v4 in fp4"
_V4_LAYERS = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
# transformers would choose by asking the device.
_EXPERTS = {"experts_implementation": "grouped_mm"}


def _deepseek(kinds: list[str]) -> dict[str, Any]:
    count = len(kinds)
    return {"num_hidden_layers": count, "layer_types": kinds, "mlp_layer_types": ["moe"] * count}


#: The configs' defaults are Qwen3.5-9B's, Qwen3.5-35B-A3B's, Qwen4's and V4-Flash's.
_MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "qwen3.5": ("qwen3_5_text", {"num_hidden_layers": 4}, {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {"num_hidden_layers": 4}, _EXPERTS),
    "qwen4": ("qwen4_text", {"num_hidden_layers": 4}, {}),
    "v4": ("deepseek_v4", _deepseek(_V4_LAYERS), _EXPERTS),
    PACKED: ("deepseek_v4", _deepseek(_V4_LAYERS[1:2]), _EXPERTS),
}


@cache
def model_of(family: str, is_patched: bool) -> Any:
    """Stock has the packed model in bf16, as transformers loads it where it has no kernels."""
    if is_patched:
        model = copy.deepcopy(model_of(family, False))
        return prefillkit.patch(_packed(model) if family == PACKED else model, strict=True)
    kind, settings, options = _MODELS[family]
    build: Any = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **settings)
        return build(config, dtype=torch.bfloat16, **options)


def _packed(model: Any) -> Any:
    """As `from_pretrained` holds DeepSeek's checkpoint: FP4 experts, and FP8 for most else."""
    for name, module in list(model.model.layers.named_modules()):
        is_float = "compressor" in name and not name.endswith("q_b_proj")
        if isinstance(module, nn.Linear) and not is_float:
            pack_linear(model.model.layers, name, FP8_BLOCKS, (False, False))
    for name, stacked in stacked_experts(model).items():
        numbers = range(stacked.num_experts)
        model.set_submodule(name, WholeExperts(stacked, numbers, lambda _: FP4_BLOCKS))
    return model.requires_grad_(False)
