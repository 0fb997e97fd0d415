"""Weights in `prefillkit.quantize`'s format, rounded layer by layer as the checkpoint loads."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.platforms import current_platform

from ..ops.linear import linear, round_rows
from . import huge_pages
from .experts import Experts, is_plain

#: The delta rule's gates, the routers and the vision tower.
_IN_FLOATS = {"in_proj_ba", "gate", "shared_expert_gate", "visual"}


def method_for(layer: Any, prefix: str) -> object:
    if not current_platform.is_cpu():
        raise ValueError("prefillkit_int8 runs only on a CPU")
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod() if _IN_FLOATS & {*prefix.split(".")} else _Int8Linear()
    if isinstance(layer, RoutedExperts):
        if not is_plain(layer):
            raise ValueError("prefillkit_int8 takes SwiGLU experts, without bias or EP")
        return _Int8Experts(layer.moe_config)
    return None


def _round(layer: nn.Module, *names: str) -> None:
    """vLLM asks as soon as a layer's weights are whole, and again at the end."""
    for name in names:
        if hasattr(layer, name):
            # Under new names, they cannot be overwritten with floats.
            rounded = round_rows(getattr(layer, name).data)
            for kind, tensor in zip(("codes", "scales"), rounded, strict=True):
                kept = huge_pages.zeros_like(tensor).copy_(tensor)
                setattr(layer, f"{name}_{kind}", nn.Parameter(kept, requires_grad=False))
            delattr(layer, name)


class _Int8Linear(OnlineLinearBase):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        _round(layer, "weight")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight_codes, layer.weight_scales, bias)


class _Int8Experts(Experts, OnlineMoEMethodBase):  # type: ignore[misc]
    create_weights = OnlineMoEMethodBase.create_weights

    def process_weights_after_loading(self, layer: Any) -> None:
        _round(layer, "w13_weight", "w2_weight")

    def stacks(self, layer: Any) -> tuple[Tensor, ...]:
        codes = *layer.w13_weight_codes.chunk(2, dim=1), layer.w2_weight_codes
        return *codes, *layer.w13_weight_scales.chunk(2, dim=1), layer.w2_weight_scales
