"""What a checkpoint's JSON files say, and the empty model that they describe."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
import transformers
from transformers import GenerationConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from .files import Files, read_json
from .quantization import refuse_other_formats

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ADVICE = "load it with transformers, and call parallelize"
#: Counts for each unit of which an object is made, or a step taken, even on the meta device.
_LARGEST = {"num_hidden_layers": 512, "depth": 512, "num_labels": 2**16, "hc_sinkhorn_iters": 2**12}
_MOST_EXPERTS = 2**18  # in all layers together
_POSITIVE = re.compile(
    r"(linear_\w+|index_|)head_dim|\w+_(heads|lora_rank)|(vocab|hidden)_size|hc_mult|index_topk"
)
_NUMBER_OR_FLAG = re.compile(
    r"do_sample|temperature|top_.|\w+_(p|penalty|token_id|length|new_tokens|ngram_size)"
)


def read_settings(files: Files) -> dict[str, Any]:
    settings = read_json(files.require(CONFIG_NAME))
    # transformers would read each of these, and so give another model.
    if other := settings.get("transformers_weights"):
        raise ValueError(f"{CONFIG_NAME} sets transformers_weights to {other!r}; {_ADVICE}")
    if files.has(ADAPTER_CONFIG_NAME):
        raise ValueError(f"{files.name} has an adapter, in {ADAPTER_CONFIG_NAME}; {_ADVICE}")
    refuse_other_formats(files, settings)
    return settings


def parse_config(class_name: str, settings: Mapping[str, Any]) -> Any:
    """transformers' config, less the quantization."""
    _check_counts(settings)
    cls = getattr(transformers, class_name).config_class
    own = settings.get("text_config", settings) if "ForCausalLM" in class_name else settings
    with _describing(class_name):
        plain = {name: value for name, value in own.items() if name != "quantization_config"}
        config = cls.from_dict(cls._decode_special_floats(plain))
        vars(config.get_text_config()).pop("quantization_config", None)
    return config


def model_config(class_name: str, settings: Mapping[str, Any]) -> Any:
    """The same, with sizes that our families can run."""
    config = parse_config(class_name, settings)
    _check_sizes(config.get_text_config())
    _check_finite(config.to_dict())
    return config


def empty_model(class_name: str, config: Any, dtype: torch.dtype) -> Any:
    """The stock model, with its weights on the meta device."""
    with _describing(class_name), torch.device("meta"):
        model = getattr(transformers, class_name)._from_config(copy.deepcopy(config), dtype=dtype)
    kept = model._keep_in_fp32_modules_strict or ()
    for name, parameter in model.named_parameters():
        if any(part in name for part in kept):
            parameter.data = parameter.data.float()
    return model


def check_dtype(name: str, dtype: object) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"{name} is {dtype!r}, expected {', '.join(map(str, DTYPES))}")


@contextmanager
def _describing(class_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{CONFIG_NAME} does not describe a {class_name} ({cause})") from error


def _check_counts(settings: Mapping[str, Any]) -> None:
    """This comes first, since transformers' configs make lists of these lengths."""
    for section in (settings, settings.get("text_config"), settings.get("vision_config")):
        for name, largest in _LARGEST.items():
            count = section.get(name) if isinstance(section, Mapping) else None
            if isinstance(count, int):
                _check_range(name, count, 0, largest)


def _check_sizes(config: Any) -> None:
    """Sizes with which a model can be built, but not listed or not run."""
    _check_range("num_hidden_layers", config.num_hidden_layers, 1, _LARGEST["num_hidden_layers"])
    for name in filter(_POSITIVE.fullmatch, (field.name for field in fields(config))):
        _check_range(name, getattr(config, name), 1, 2**62)
    for name in ("n_routed_experts", "num_experts"):
        if hasattr(config, name) and hasattr(config, "num_experts_per_tok"):
            _check_range(name, getattr(config, name), 1, _MOST_EXPERTS // config.num_hidden_layers)
            _check_range(
                "num_experts_per_tok", config.num_experts_per_tok, 1, getattr(config, name)
            )
    for kind, rate in (getattr(config, "compress_rates", None) or {}).items():
        if kind != "sliding_attention":
            _check_range(f"compress rate of {kind}", rate, 1, 2**31)


def _check_finite(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _check_finite(value)
        elif _is_not_finite(value) and (name, value) != ("swiglu_limit", math.inf):
            raise ValueError(f"{CONFIG_NAME}'s {name} is {value}, expected a finite number")


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _check_range(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{CONFIG_NAME}'s {name} is {value!r}, expected from {least} to {most}")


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
        _check_numbers(given)
        config = GenerationConfig.from_dict(given)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path or CONFIG_NAME} has a bad setting for generate: {error}"
        ) from error
    config._original_object_hash = hash(config)
    return config


def _check_numbers(given: Mapping[str, Any]) -> None:
    """`generate` would fail on these only after the load, or take "false" for true."""
    for name in filter(_NUMBER_OR_FLAG.fullmatch, given):
        for value in given[name] if isinstance(given[name], list) else [given[name]]:
            if isinstance(value, str) or _is_not_finite(value):
                raise ValueError(f"{name} holds {value!r}, expected a number, true or false")
