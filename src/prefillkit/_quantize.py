"""`quantize`, and telling transformers of the int8 format without importing it."""

from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import TypeVar

from torch import nn

from _prefillkit_vllm.after_import import after_import

from .models.plain_values import as_flag
from .models.versions import check_transformers_version

_Model = TypeVar("_Model", bound=nn.Module)


def quantize(model: _Model, *, int8_attention: bool = True) -> _Model:
    """Hold the Linears and experts of a transformers model's decoder layers in int8, in place.

    The model runs faster on the CPU, in less memory, and its results change slightly. It need not
    be patched. `save_pretrained` keeps the int8 weights, and `from_pretrained` reads them in a
    program that has imported prefillkit.

    Args:
        int8_attention: whether a patched model's attention multiplies in int8 too, in a prefill.
    """
    int8_attention = as_flag("int8_attention", int8_attention)
    check_transformers_version()
    from .models.quantizing import convert, quantizer

    if not isinstance(model, nn.Module) or not (models := convert.transformers_models(model)):
        raise TypeError(f"model is {type(model).__name__}, expected a transformers model")
    quantizer.quantize(models, int8_attention)
    return model


def _register(_: ModuleType) -> None:
    # A release that lacks what the quantizer needs must itself still import. `quantize` will raise.
    with suppress(ImportError):
        import_module(".models.quantizing.quantizer", __package__)


after_import("transformers.modeling_utils", _register)
