"""The convolution and the delta rule, in the place of the one operator that vLLM has for both.

The layer around that operator changes in every release, and is left as it is.
"""

import dataclasses
import inspect
import re
import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as stock

from . import batch
from .delta_rule_probe import KNOWN_FIELDS, outputs, tiny_copy
from .probes import require_close

NAME = "linear-attention"


class _KeepUnpacked(UnquantizedLinearMethod):  # type: ignore[misc]
    """vLLM would reorder the convolution's weight for its own kernel."""

    def process_weights_after_loading(self, layer: Any) -> None:
        pass


def find(model: nn.Module, config: Any) -> list[Any]:
    return [m for m in model.modules() if isinstance(m, QwenGatedDeltaNetAttention)]


def install(layer: Any, config: Any) -> None:
    if layer.A_log.is_cpu:
        layer.conv1d.quant_method = _KeepUnpacked()
    else:
        layer._forward_core = partial(_run, layer)


def _run(layer: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    # There is no metadata while the engine warms up.
    by_layer = get_forward_context().attn_metadata
    if (step := by_layer and by_layer.get(layer.prefix)) and step.num_actual_tokens:
        if step.num_spec_decodes:
            _clear_new_slots(layer, step, by_layer)
        core_attn_out.copy_(batch.run(layer, step, batch.Tokens(mixed_qkv, a, b)))


def _clear_new_slots(layer: Any, step: Any, by_layer: dict[str, Any]) -> None:
    """A prompt of one token can arrive padded with drafts, and so be taken to have a state.

    Its slot still holds what an earlier request left there. Only attention is told the lengths.
    """
    if told := next((each for each in by_layer.values() if hasattr(each, "seq_lens")), None):
        is_new = (told.seq_lens == told.query_start_loc.diff())[step.spec_sequence_masks]
        for slot in step.spec_state_indices_tensor[: len(is_new), 0][is_new].tolist():
            for pool in layer.kv_cache:
                pool[slot].zero_()


def _core(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: Any) -> None:
    layer = get_forward_context().no_compile_layers[getattr(layer_name, "value", layer_name)]
    run = _run if isinstance(layer.conv1d.quant_method, _KeepUnpacked) else _run_stock
    run(layer, mixed_qkv, b, a, core_attn_out)


def _run_stock(layer: Any, *tensors: Tensor) -> None:
    stock.cpu_gdn_attention_core(*tensors, layer.prefix)


@cache
def _override_operator() -> object:
    """It lasts as long as the result is kept."""
    library = torch.library.Library("vllm", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("cpu_gdn_attention_core", _core, "CPU", allow_override=True)  # type: ignore[no-untyped-call]
    return library


def check(layer: Any, config: Any, compares: bool) -> None:
    if not type(layer).__module__.startswith("vllm."):
        raise ValueError(f"{type(layer).__module__} has replaced the layer")
    if layer.activation != "silu" or layer.conv1d.bias is not None:
        raise ValueError("the convolution has a bias, or no SiLU")
    # So that the kernels refuse no size or dtype while serving.
    outputs(tiny_copy(layer, config.model_config.dtype), _run)
    if compares:
        _refuse_new_duties()
        # vLLM's kernels take only bf16.
        ours, theirs = tiny_copy(layer, torch.bfloat16), tiny_copy(layer, torch.bfloat16)
        layer.conv1d.quant_method.process_weights_after_loading(theirs.conv1d)
        require_close(outputs(ours, _run), outputs(theirs, _run_stock))
    if layer.A_log.is_cpu:
        # It could fail, and it changes nothing for a layer that is not installed.
        _override_operator()


def _refuse_new_duties() -> None:
    """Equal outputs would not show a duty that only a new argument or field asks for."""
    theirs, ours = (inspect.signature(f).parameters for f in (stock.cpu_gdn_attention_core, _core))
    fields = {field.name for field in dataclasses.fields(stock.GDNAttentionMetadata)}
    read = fields & set(re.findall(r"\w+", inspect.getsource(stock)))
    if new := (theirs.keys() - ours.keys()) | (read - KNOWN_FIELDS):
        raise ValueError(f"this release also reads {', '.join(sorted(new))}")
