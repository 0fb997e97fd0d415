"""Saving and loading int8 models through transformers. Importing this registers the format."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ..patching.pickles import PickledByKind
from .config import METHOD, Int8Config
from .convert import describe, own_config, plan
from .mapped_files import release_pages
from .matrices import Matrix, chosen, matrices, obstacle

register_quantization_config(METHOD)(Int8Config)


def quantize(models: list[Any], int8_attention: bool) -> None:
    """Each weight is freed as it is converted, so all are checked first."""
    for model, left in [(model, plan(model)) for model in models]:
        if not hasattr(model, "hf_quantizer"):
            own_config(model)
        try:
            for matrix in left:
                matrix.convert(matrix.floats)
        finally:
            # After an interrupt the config is still true, and another call does the rest.
            _announce(model, int8_attention)


def _announce(model: Any, int8_attention: bool) -> None:
    """Give the model, and the decoder within it, what `from_pretrained` gives a quantized one."""
    # Not above, since importing these may be what imports transformers, and with it this module.
    from ..qwen3_5.attend import allow_int8
    from ..qwen3_5.classes import is_attention

    for attention in filter(is_attention, model.modules()):
        allow_int8(attention, int8_attention)
    config = describe(model)
    config.int8_attention = int8_attention
    for part in (model, model.base_model, model.get_decoder()):
        if hasattr(part, "save_pretrained"):
            part.is_quantized, part.quantization_method = True, METHOD
            part.config.quantization_config, part.hf_quantizer = config, Int8Quantizer(config)
            # Saving must not undo what loading did, such as stacking experts, on their codes.
            part._weight_conversions = []


@register_quantizer(METHOD)
class Int8Quantizer(PickledByKind, HfQuantizer):
    """A float checkpoint is read into the stock model, whose modules are converted one by one."""

    quantization_config: Int8Config
    is_trainable = is_compileable = True

    def is_serializable(self, *args: object, **kwargs: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """transformers only warns of a format that it does not know, and then makes up the weights
        that it misses. It does raise for one of the wrong shape, so one such is saved."""
        first = next(matrix for matrix in matrices(model) if matrix.held)
        return model.state_dict() | {_keys(model, [first]).popitem()[0]: torch.zeros(1)}, {}

    def validate_environment(self, *args: object, device_map: Any = None, **kwargs: object) -> None:
        places = device_map.values() if isinstance(device_map, dict) else ()
        if others := sorted({str(place) for place in places} - {"cpu"}):
            raise ValueError(f"int8 runs only on the CPU, and the device_map names {others}")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, self._files = self.quantization_config, kwargs.get("checkpoint_files") or ()
        if not self.pre_quantized:
            if config.modules is not None:
                raise ValueError("Int8Config's modules are for saved models: leave them out")
            self._waiting = _keys(model, [matrix for matrix in chosen(model) if matrix.is_known()])
            return
        stored = [matrix for matrix in matrices(model) if config.holds(matrix)]
        if not stored:
            raise ValueError(
                f"quantization_config's modules name no layer of {type(model).__name__}: "
                f"they are {config.modules!r:.200}"
            )
        ignored = {*(model._keys_to_ignore_on_load_unexpected or ())}
        ignored |= {rf"{re.escape(stored[0].name)}(\.weight)?$"}
        model._keys_to_ignore_on_load_unexpected = ignored
        for matrix in stored:
            if not matrix.is_known():
                raise ValueError(f"{matrix.name} was saved in int8, but its class was altered")
            matrix.convert(matrix.floats)
        self._shapes = {m.name: (m.held.codes.shape, m.held.scales.shape) for m in stored}

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        """A saved model has the model's own layout. Only its names' prefixes may differ."""
        if self.pre_quantized:
            return [each for each in weight_conversions if not hasattr(each, "operations")]
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: object) -> bool:
        return not self.pre_quantized and param_name in self._waiting

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> "Int8Quantizer":
        return self

    def convert(self, tensors: dict[str, Any], missing_keys: Any = None, **kwargs: object) -> Any:
        """Take the weights that become int8, and hand back the rest for transformers to place."""
        for key in tensors.keys() & self._waiting.keys():
            weight, matrix = tensors[key], self._waiting[key]
            weight = weight[0] if isinstance(weight, list) else weight
            if weight.shape != matrix.floats.shape:
                shapes = f"{tuple(weight.shape)}, expected {tuple(matrix.floats.shape)}"
                raise ValueError(f"{key} has shape {shapes}")
            # transformers only logs an error from here. A bad weight is refused after loading.
            if not obstacle(weight):
                matrix.convert(weight)
                missing_keys.discard(key)
                del tensors[key]
        release_pages(self._files)
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **kwargs: object) -> None:
        int8_attention = self.quantization_config.int8_attention
        if self.pre_quantized:
            self._check_loaded(model)
            _announce(model, int8_attention)
        else:
            quantize([model], int8_attention)

    def _check_loaded(self, model: Any) -> None:
        """transformers would leave a missing tensor uninitialised."""
        for matrix in filter(Matrix.is_known, matrices(model)):
            tensors = (matrix.held.codes, matrix.held.scales) if matrix.held else (matrix.floats,)
            if not all(getattr(tensor, "_is_hf_initialized", False) for tensor in tensors):
                kind = "int8 codes and scales" if matrix.held else "float weight"
                raise ValueError(
                    f"the checkpoint lacks the {kind} of {matrix.name}, which its config's "
                    "quantization_config announces"
                )
            shapes = tuple(tensor.shape for tensor in tensors)
            if matrix.held and shapes != self._shapes[matrix.name]:
                expected = self._shapes[matrix.name]
                raise ValueError(f"{matrix.name} has shapes {shapes}, expected {expected}")


def _keys(model: Any, wanted: list[Matrix]) -> dict[str, Matrix]:
    """By their names in the state_dict of the float model."""
    names = {module: name for name, module in model.named_modules()}
    return {f"{names[matrix.module]}.{matrix.parameter}": matrix for matrix in wanted}
