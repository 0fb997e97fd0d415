"""vLLM's routed experts, grouped, with their gather, gate and sum fused. Its router still runs."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import (
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)

from ..models.linear.dense import kernel_is_faster
from ..ops.linear import routed_experts
from ..ops.runtime.torch_private import sharing_all_but_parameters
from . import huge_pages
from .probes import random, require_close

NAME = "expert"


class Experts(FusedMoEMethodBase):  # type: ignore[misc]
    """It reads the weights as they were loaded."""

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        UnquantizedFusedMoEMethod(self.moe).create_weights(layer, *args, **kwargs)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def stacks(self, layer: Any) -> tuple[Tensor, ...]:
        """Gate, up and down, and then any scales."""
        return *layer.w13_weight.chunk(2, dim=1), layer.w2_weight

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: object,
    ) -> Tensor:
        """vLLM runs the shared expert itself."""
        stacks: Any = self.stacks(layer)
        return routed_experts(x, topk_ids, topk_weights, *stacks).to(x.dtype)


def is_plain(layer: Any) -> bool:
    """Whether these are SwiGLU experts without biases, and all on this rank."""
    moe = layer.moe_config
    is_unusual = moe.has_bias or moe.use_ep or layer.apply_router_weight_on_input
    return moe.activation.value == "silu" and not is_unusual


def find(model: nn.Module, config: Any) -> list[Any]:
    if config.lora_config is not None or not kernel_is_faster(config.model_config.dtype, 1):
        return []
    layers: list[Any] = [m for m in model.modules() if isinstance(m, RoutedExperts)]
    return [m for m in layers if type(m.quant_method) is UnquantizedFusedMoEMethod and is_plain(m)]


def install(layer: Any, config: Any) -> None:
    # vLLM's own is a submodule, which only another could replace.
    del layer.quant_method
    layer.quant_method = Experts(layer.moe_config)
    for weight in (layer.w13_weight, layer.w2_weight):
        weight.data = huge_pages.zeros_like(weight.data)


def check(layer: Any, config: Any, compares: bool) -> None:
    """On two experts of the true size."""
    dtype, width = config.model_config.dtype, layer.w13_weight.shape[2]
    x, choices = random(3, width, dtype=dtype), torch.tensor([[0, 1], [1, 0], [0, 1]]).int()

    def total(method: Any) -> Any:
        tiny = sharing_all_but_parameters(layer)
        for name in ("w13_weight", "w2_weight"):
            weight = random(2, *getattr(layer, name).shape[1:], dtype=dtype) * width**-0.5
            setattr(tiny, name, nn.Parameter(weight, requires_grad=False))
        method.process_weights_after_loading(tiny)
        return method.apply(tiny, x, random(3, 2, dtype=torch.float32), choices, None, None)

    ours = total(Experts(layer.moe_config))
    if compares:
        require_close(ours, total(UnquantizedFusedMoEMethod(layer.moe_config)))
