"""What a checkpoint's JSON files say, and the empty model that they describe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from ..checks import check_choice
from ..quantized import BLOCKS, FP4, FP8, Format
from .files import Files, read_json

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ADVICE = "load it with transformers, and call parallelize"


@dataclass(frozen=True)
class Quantization:
    """The formats that a config announces. Each tensor's own dtype has the last word."""

    linears: Format
    experts: Format


def read_settings(files: Files) -> dict[str, Any]:
    settings = read_json(files.require(CONFIG_NAME))
    # transformers would read each of these, and so give another model.
    if other := settings.get("transformers_weights"):
        raise ValueError(f"{CONFIG_NAME} sets transformers_weights to {other!r}; {_ADVICE}")
    if files.find(ADAPTER_CONFIG_NAME):
        raise ValueError(f"{files.name} has an adapter, in {ADAPTER_CONFIG_NAME}; {_ADVICE}")
    return settings


def quantization_in(settings: Mapping[str, Any]) -> Quantization | None:
    given = settings.get("quantization_config")
    if not given:
        return None
    if not isinstance(given, dict):
        raise ValueError(f"{CONFIG_NAME}'s quantization_config is {given!r}, expected an object")
    if (method := given.get("quant_method")) != "fp8":
        raise ValueError(
            f"{CONFIG_NAME}'s quant_method is {method!r}, expected 'fp8' or none; {_ADVICE}"
        )
    block = given.get("weight_block_size") or list(BLOCKS[FP8])
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(isinstance(side, int) and side > 0 for side in block):
        raise ValueError(f"{CONFIG_NAME}'s weight_block_size is {block!r}, expected two sizes")
    scales = torch.uint8 if given.get("scale_fmt") == "ue8m0" else torch.float32
    kind = settings.get("expert_dtype") or given.get("expert_dtype") or "fp8"
    check_choice(f"{CONFIG_NAME}'s expert_dtype", kind, ("fp4", "fp8"))
    fp8_experts = Format(FP8, torch.float32, tuple(block))
    experts = Format(FP4, torch.uint8, BLOCKS[FP4]) if kind == "fp4" else fp8_experts
    return Quantization(Format(FP8, scales, tuple(block)), experts)


def empty_model(class_name: str, settings: Mapping[str, Any], dtype: torch.dtype | None) -> Any:
    """The stock model, with its weights on the meta device. It knows of no quantization."""
    if dtype is not None and dtype not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}, expected {', '.join(map(str, DTYPES))} or None")
    cls = getattr(transformers, class_name)
    own = settings.get("text_config", settings) if "ForCausalLM" in class_name else settings
    try:
        plain = {name: value for name, value in own.items() if name != "quantization_config"}
        config = cls.config_class.from_dict(cls.config_class._decode_special_floats(plain))
        usual = torch.bfloat16 if settings.get("quantization_config") else torch.float32
        dtype = dtype or config.dtype or config.get_text_config().dtype or usual
        with torch.device("meta"):
            model = cls._from_config(config, dtype=dtype)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{CONFIG_NAME} does not describe a {class_name} ({cause})") from error
    if dtype not in DTYPES:
        raise ValueError(
            f"{CONFIG_NAME}'s dtype is {dtype}, expected {', '.join(map(str, DTYPES))}"
        )
    kept = model._keep_in_fp32_modules_strict or ()
    for name, parameter in model.named_parameters():
        if any(part in name for part in kept):
            parameter.data = parameter.data.float()
    return model


def compute_buffers(model: Any, device: torch.device) -> None:
    """Make the buffers that no checkpoint holds, such as rope's frequencies."""
    saved = model.state_dict().keys()
    names = [name for name, _ in model.named_buffers(remove_duplicate=False) if name not in saved]
    for name in names:
        path, _, leaf = name.rpartition(".")
        unset = torch.full_like(model.get_buffer(name), torch.nan, device=device)
        setattr(model.get_submodule(path), leaf, unset)
    # The weights are still on the meta device, where this leaves them.
    model.initialize_weights()
    for name in names:
        if model.get_buffer(name).isnan().any():
            raise RuntimeError(f"transformers {transformers.__version__} did not compute {name}")


def read_generation_config(files: Files, settings: Mapping[str, Any]) -> Any:
    path = files.find(GENERATION_CONFIG_NAME)
    given = read_json(path) if path else None
    try:
        if given is None:
            return GenerationConfig.from_model_config(dict(settings))
        config = GenerationConfig.from_dict(given)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{path or CONFIG_NAME} has a bad setting for generate: {error}"
        ) from error
    config._original_object_hash = hash(config)
    return config
