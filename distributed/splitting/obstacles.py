"""What other libraries may have done to a model that a split prefill would leave out.

This is looked for at each prefill, so it does not matter who came to the model first.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ...models.linear.experts import WholeExperts
from ...models.linear.packed import PackedLinear
from ...models.patching.classes import class_name
from ...models.patching.modules import hook_reads_results, is_stock
from ...models.patching.wrappers import is_in_layers
from ...ops.runtime.torch_private import hooks, own_parameters
from .comparison import describe


def name_in(model: nn.Module, module: nn.Module) -> str:
    name = next(name for name, candidate in model.named_modules() if candidate is module)
    return f"{name} ({type(module).__module__}.{type(module).__name__})"


def foreign_changes(
    model: Any, decoder: Any, replaced: Iterable[nn.Module], skipped: Iterable[nn.Module]
) -> Iterator[str]:
    """Each change, in words that follow "a prefill with".

    Args:
        replaced: modules whose forward a split prefill replaces, or relies on.
        skipped: modules that it does not even call, so that their hooks would not run.
    """
    for adapter, config in getattr(model, "peft_config", {}).items():
        if not is_in_layers(config) and not config.is_prompt_learning:
            yield f"the adapter {adapter!r} ({type(config).__name__})"
    for module in decoder.modules():
        if any(weight is not None and weight.is_meta for weight in own_parameters(module).values()):
            yield "offloaded weights"
        for hook in hooks(module, "forward_pre").values():
            # That is how PEFT hands its layers what they need to know of the whole batch.
            if getattr(getattr(hook, "func", hook), "__module__", "").startswith("peft."):
                yield f"PEFT's arguments {describe(getattr(hook, 'keywords', None))}"
    attention = decoder.config._attn_implementation or "eager"
    is_flash = "flash" in attention and "paged" not in attention
    if attention not in ("eager", "sdpa", "flex_attention") and not is_flash:
        yield f"the attention implementation {attention!r}"
    for module in replaced:
        if not is_stock(module):
            yield f"another library's forward on {name_in(model, module)}"
        is_attention = class_name(module).endswith("Attention")
        if is_attention and attention == "eager" and hook_reads_results(module):
            yield f"a hook that gets the attention weights of {name_in(model, module)}"
    for module in skipped:
        if not is_stock(module) or hooks(module, "forward") or hooks(module, "forward_pre"):
            yield f"a hook or another library's forward on {name_in(model, module)}"


def refuse_lost_adapters(model: nn.Module) -> None:
    """PEFT does not know these layers, and leaves out their part of an adapter."""
    for name, config in getattr(model, "peft_config", {}).items():
        has_own_layers = any(isinstance(m, PackedLinear | WholeExperts) for m in model.modules())
        if has_own_layers and not config.is_prompt_learning:
            raise ValueError(
                f"the adapter {name!r} cannot reach packed weights or experts that are dealt out "
                "whole: merge it into the checkpoint, or load with transformers and parallelize"
            )


def adapter_state(model: nn.Module) -> str | None:
    """Which of PEFT's adapters are switched on."""
    if not hasattr(model, "peft_config"):
        return None
    layer: Any = next((m for m in model.modules() if hasattr(m, "_disable_adapters")), None)
    return None if layer is None or layer.disable_adapters else describe(layer.active_adapters)


def adapter_settings(module: nn.Module) -> dict[str, str]:
    """What decides, besides its weights, what one of PEFT's layers adds."""
    if not hasattr(type(module), "disable_adapters") or not hasattr(module, "_disable_adapters"):
        return {}
    names = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")
    return {name: describe(getattr(module, name, None)) for name in names}
