"""The quantization that a checkpoint's JSON files announce."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import CONFIG_NAME

from ..linear.packed import BLOCKS, FP4, FP8, Format
from ..plain_values import check_choice
from .files import Files, read_json

_MODELOPT_NAME = "hf_quant_config.json"
_FORMATS = "only FP8 in blocks, DeepSeek's FP4 experts and plain weights can be loaded"
#: A key of quantization_config -> what it may be, if it is set. NVFP4's quant_method is "fp8" too.
_READABLE = {
    "quant_method": ("fp8",),
    "moe_quant_algo": (),
    "quant_algo": (),
    "fmt": ("e4m3",),
    "scale_fmt": ("float", "ue8m0"),
    "activation_scheme": ("dynamic",),
    "expert_dtype": ("fp4", "fp8"),
    "quantized_layers": (),
    "config_groups": (),
}
#: Where MLX and the first releases of compressed-tensors describe their formats.
_OTHER_SECTIONS = ("quantization", "compression_config")
_LONGEST_SIDE = 2**31


@dataclass(frozen=True)
class Quantization:
    """The formats that a config announces. Each tensor's own dtype has the last word."""

    linears: Format
    experts: Format


def quantization_in(settings: Mapping[str, Any]) -> Quantization | None:
    if not (given := _section(settings)):
        return None
    if (method := given.get("quant_method")) != "fp8":
        raise ValueError(f"{CONFIG_NAME}'s quant_method is {method!r}, but {_FORMATS}")
    # None stands for one scale a tensor.
    block = given.get("weight_block_size", list(BLOCKS[FP8]))
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(side) is int and 0 < side <= _LONGEST_SIDE for side in block):
        raise ValueError(f"{CONFIG_NAME}'s weight_block_size is {block!r}, expected two sizes")
    scales = torch.uint8 if given.get("scale_fmt") == "ue8m0" else torch.float32
    kind = settings.get("expert_dtype") or given.get("expert_dtype") or "fp8"
    check_choice(f"{CONFIG_NAME}'s expert_dtype", kind, ("fp4", "fp8"))
    fp8_experts = Format(FP8, torch.float32, tuple(block))
    experts = Format(FP4, torch.uint8, BLOCKS[FP4]) if kind == "fp4" else fp8_experts
    return Quantization(Format(FP8, scales, tuple(block)), experts)


def refuse_other_formats(files: Files, settings: Mapping[str, Any]) -> None:
    given = _section(settings)
    foreign = {key: given.get(key) for key in _READABLE if given.get(key) not in _READABLE[key]}
    _refuse(CONFIG_NAME, foreign | {key: settings.get(key) for key in _OTHER_SECTIONS})
    if path := files.find(_MODELOPT_NAME):
        content = read_json(path)
        own = content.get("quantization")
        own = own if isinstance(own, dict) else content
        _refuse(_MODELOPT_NAME, {key: own.get(key) for key in ("moe_quant_algo", "quant_algo")})


def _refuse(file: str, settings: Mapping[str, object]) -> None:
    if found := [f"{key} is {value!r:.80}" for key, value in settings.items() if value]:
        raise ValueError(f"{file}'s {' and its '.join(found)}, but {_FORMATS}")


def _section(settings: Mapping[str, Any]) -> dict[str, Any]:
    """transformers looks in the text model's config too."""
    given, text = settings.get("quantization_config"), settings.get("text_config")
    if not given and isinstance(text, dict):
        given = text.get("quantization_config")
    if given and not isinstance(given, dict):
        raise ValueError(f"{CONFIG_NAME}'s quantization_config is {given!r}, expected an object")
    return given or {}
