"""Quantizing a model that is in memory."""

import copy
import warnings
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..linear.packed import PackedLinear
from ..patching.wrappers import is_sharded
from .config import METHOD, Int8Config
from .matrices import Matrix, chosen, matrices, obstacle


def transformers_models(model: nn.Module) -> list[Any]:
    """The outermost ones, within PEFT's wrappers, torch.compile's and the like."""
    if isinstance(model, PreTrainedModel):
        return [model]
    found = (each for child in model.children() for each in transformers_models(child))
    return list(dict.fromkeys(found))


def plan(model: Any) -> list[Matrix]:
    """What is left to convert. This raises if any of that cannot be, and changes nothing."""
    if (method := getattr(model, "quantization_method", METHOD)) != METHOD:
        method = getattr(method, "value", method)
        raise ValueError(f"the model is already quantized with {method}: load it in floats")
    if is_sharded(model):
        raise ValueError("cannot quantize a model that is sharded, by FSDP, a tp_plan or the like")
    wanted = chosen(model)
    known = [matrix for matrix in wanted if matrix.is_known()]
    for matrix in wanted:
        # Offloading replaces a forward too, and is the cause to name.
        is_offloaded = any(weight.is_meta for weight in matrix.module.parameters())
        if (is_offloaded or matrix.is_known()) and (cause := obstacle(matrix.floats)):
            raise ValueError(f"cannot quantize {matrix.name}, as its weight {cause}")
    unknown = {type(m.module).__name__: m.name for m in wanted if not m.is_known()}
    listed = ", ".join(f"{name} ({kind})" for kind, name in unknown.items())
    if not known and not any(matrix.held for matrix in matrices(model)):
        if any(isinstance(module, PackedLinear) for module in model.modules()):
            raise ValueError("the model's Linears are already packed, in FP8 or FP4")
        found = f", only layers that are altered or unknown, such as {listed}" if listed else ""
        raise ValueError(f"{type(model).__name__}'s layers have no Linear to quantize{found}")
    if unknown:
        message = (
            f"prefillkit leaves layers that are altered or unknown in floats, such as {listed}"
        )
        warnings.warn(message, stacklevel=4)
    return known


def own_config(model: Any) -> None:
    """Models that were built from one config share it, and the others are still floats.

    One without a head may lie inside a model that has to learn of the change through that config.
    """
    if model.base_model is model:
        return
    copies: dict[int, Any] = {}
    original = model.config
    copy.deepcopy(original, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if hasattr(value, "to_diff_dict") and id(value) in copies:
                vars(module)[name] = copies[id(value)]


def describe(model: Any) -> Int8Config:
    return Int8Config.describing(matrices(model))
