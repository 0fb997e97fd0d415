"""Changing a model that vLLM has built and is about to load: all of it, or nothing."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from .. import __version__
from . import batch, policy
from .layers import CpuLayer, CudaLayer
from .linear import KeepUnpacked, faster_methods


class Fusion:
    """Only `apply` changes anything, and it only assigns what has been made ready."""

    def __init__(self, model: Any, config: Any) -> None:
        self._config = config
        # A part of the model may be compiled under a copy of the config.
        self._configs = [
            config,
            *(m.vllm_config for m in model.modules() if "vllm_config" in vars(m)),
        ]
        self._on_cpu = config.device_config.device_type == "cpu"
        text: Any = getattr(model, "language_model", model)
        self._layers = [m for m in text.modules() if isinstance(m, QwenGatedDeltaNetAttention)]
        self._methods = faster_methods(text)
        self._linears = sum(isinstance(m, LinearBase | ParallelLMHead) for m in self._methods)
        if self._on_cpu:
            self._methods |= {layer.conv1d: KeepUnpacked() for layer in self._layers}

    def obstacle(self) -> str | None:
        if not self._layers:
            return "the model has no linear-attention layer here"
        reasons = (policy.obstacle(self._config), *map(_layer_obstacle, self._layers))
        return next(filter(None, reasons), None) or _refusal(self._layers[0])

    def apply(self) -> str:
        """Returns what it did, for the log."""
        for layer in self._layers:
            layer.__class__ = CpuLayer if self._on_cpu else CudaLayer
        for module, method in self._methods.items():
            vars(module)["quant_method"] = method
        done = f"{__version__} replaced {len(self._layers)} linear-attention layers"
        if self._on_cpu:
            done += f", their gated norms and {self._linears} Linear layers"
        # vLLM finds a compiled graph on disk by its config, and must not find the stock model's.
        for config in self._configs:
            config.additional_config = config.additional_config | {"prefillkit": done}
        return done


def _layer_obstacle(layer: Any) -> str | None:
    for module in (layer, layer.norm):
        for code in (type(module), type(module).forward):
            if not code.__module__.startswith("vllm."):
                return f"{code.__module__} has replaced the linear attention or its norm"
    if (layer.activation, layer.norm.activation) != ("silu", "silu"):
        return f"the activations are {layer.activation} and {layer.norm.activation}, not silu"
    return None


@torch.no_grad()
def _refusal(layer: Any) -> str | None:
    """Run a token through the kernels now, so that they refuse no size or dtype while serving."""
    weight = layer.conv1d.weight.data
    layouts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    pools = [weight.new_zeros(2, *shape, dtype=dtype) for shape, dtype in layouts]
    gates = weight.new_zeros(1, len(layer.A_log))
    tokens = batch.Tokens(weight.new_zeros(1, len(weight)), gates, gates)
    bounds = torch.arange(2, dtype=torch.int32, device=weight.device)
    step = SimpleNamespace(
        num_spec_decodes=0,
        non_spec_query_start_loc=bounds,
        non_spec_state_indices_tensor=bounds[1:],
        prefill_query_start_loc=bounds,
        prefill_state_indices=bounds[1:],
        prefill_has_initial_state=False,
    )
    try:
        for step.num_prefills, step.num_decodes in ((1, 0), (0, 1)):
            batch.run(layer, pools, step, tokens)
    except (ValueError, RuntimeError) as error:
        return f"its kernels refuse this model: {error}"
    return None
