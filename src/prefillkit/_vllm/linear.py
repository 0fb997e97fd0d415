"""vLLM's 16-bit Linear layers on our matmul.

vLLM would repack each weight for oneDNN and drop the original. Ours reads it as it was loaded.
"""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from ..models.linear.dense import kernel_is_faster
from ..ops.linear import linear
from . import huge_pages
from .probes import random, require_close

NAME = "Linear"


class _Linear(UnquantizedLinearMethod):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM's own class of parameter would send every call through its Python. Later loads
        # write to this same memory.
        vars(layer).setdefault("plain_weight", layer.weight.data)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.plain_weight, None, bias)


class _Head(UnquantizedEmbeddingMethod):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, None, bias)


def find(model: nn.Module, config: Any) -> list[Any]:
    dtype = config.model_config.dtype
    if dtype.itemsize != 2 or not kernel_is_faster(dtype, 1):
        return []

    def gains(layer: Any) -> bool:
        # A subclass of the method has its own ways.
        plain = UnquantizedEmbeddingMethod if _is_head(layer) else UnquantizedLinearMethod
        is_plain = type(getattr(layer, "quant_method", None)) is plain
        return is_plain and layer.weight.dim() == 2 and layer.weight.dtype == dtype

    return list(filter(gains, model.modules()))


def _is_head(layer: Any) -> bool:
    return isinstance(layer, ParallelLMHead)


def install(layer: Any, config: Any) -> None:
    layer.quant_method = _Head() if _is_head(layer) else _Linear()
    layer.weight.data = huge_pages.zeros_like(layer.weight.data)


def check(layer: Any, config: Any, compares: bool) -> None:
    def product(method: Any) -> Any:
        tiny, dtype = nn.Module(), config.model_config.dtype
        tiny.weight = nn.Parameter(random(32, 64, dtype=dtype), requires_grad=False)
        method.process_weights_after_loading(tiny)
        return method.apply(tiny, random(3, 64, dtype=dtype), random(32, dtype=dtype))

    ours = product(_Linear())
    if compares:
        require_close(ours, product(UnquantizedLinearMethod()))
