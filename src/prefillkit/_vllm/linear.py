"""vLLM's Linear layers on `patch`'s matmul, for a CPU that emulates their dtype.

vLLM would repack each weight for oneDNN and drop the original. Ours reads it as it was loaded.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.torch_utils import direct_register_custom_op

from ..models.linear.dense import fastest_linear, is_slow
from ..ops.linear import linear

_DECODE_ROWS = 16


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Straight to the kernel, even for one row: it has to keep up with packed weights.
    if x.ndim == 2 and len(x) <= _DECODE_ROWS and x.dtype == weight.dtype:
        return linear(x, weight, None, bias)
    return fastest_linear(x, weight, bias)


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


# An operator, because vLLM traces a model once and would keep the choice made for that many rows.
direct_register_custom_op("prefillkit_linear", _multiply, fake_impl=_allocate, dispatch_key="CPU")


class KeepUnpacked(UnquantizedLinearMethod):  # type: ignore[misc]
    """For the convolution, whose weight vLLM reorders on a CPU with BF16."""

    def process_weights_after_loading(self, layer: Any) -> None:
        pass


class _Linear(UnquantizedLinearMethod):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM's own class of parameter would send every call through its Python.
        layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
        layer.cpu_linear = torch.ops.vllm.prefillkit_linear.default


class _Head(UnquantizedEmbeddingMethod):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        layer.cpu_linear = torch.ops.vllm.prefillkit_linear.default


_FASTER = {UnquantizedLinearMethod: _Linear, UnquantizedEmbeddingMethod: _Head}


def faster_methods(model: nn.Module) -> dict[nn.Module, object]:
    """A new `quant_method` for each layer that gains. A subclass's method has its own ways."""
    return {
        layer: method()
        for layer in model.modules()
        if (method := _FASTER.get(type(getattr(layer, "quant_method", None))))
        and (weight := layer.get_parameter("weight").data).dim() == 2
        and weight.itemsize == 2
        and is_slow(weight)
    }
