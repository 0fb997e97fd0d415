"""What other libraries have done to a module, which decides how much of its work we may take."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ...ops.runtime.torch_private import has_hooks, hooks, keyword_hooks
from .classes import class_name, stock_forward
from .stand_in import forward_attribute, inner_forward, leads_to_class

#: transformers leaves these hooks in place. They do nothing unless a call asks for more outputs.
IDLE_HOOKS = "transformers.utils.output_capturing"
#: FSDP's hooks and the FLOP counter's pass a call's arguments and results on without reading them.
_BLIND_HOOKS = (IDLE_HOOKS, "torch.distributed.", "torch.utils.module_tracker")


def has_stock_forward(layer: nn.Module) -> bool:
    """Whether the module computes what its class does, with or without forwards of ours."""
    return leads_to_class(inner_forward(layer), layer)


def is_stock(layer: nn.Module) -> bool:
    """The same, and that class's forward is transformers' or torch's own."""
    return has_stock_forward(layer) and stock_forward(layer) is not None


def is_hooked(layer: nn.Module) -> bool:
    """Backward hooks count without gradients too, so that a model gives the same values."""
    return has_hooks(layer)


def hook_reads_keywords(layer: nn.Module) -> bool:
    return _any_reads(keyword_hooks(layer))


def hook_reads_results(layer: nn.Module) -> bool:
    return _any_reads((*hooks(layer, "forward").values(), *hooks(None, "forward").values()))


def has_its_weights(layer: nn.Module) -> bool:
    """accelerate's wrapper brings in offloaded weights when the module is called. Under a
    device map that offloads nothing, it only moves the inputs."""
    if forward_attribute(layer) == "forward":
        return True
    hook: Any = vars(layer).get("_hf_hook")
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload


def can_skip(layer: nn.Module, name: str) -> bool:
    """Whether a kernel may do this module's work without calling it, and nobody would miss that."""
    return (
        class_name(layer) == name
        and has_its_weights(layer)
        and is_stock(layer)
        and not is_hooked(layer)
    )


def _any_reads(hooks: Iterable[Callable[..., Any]]) -> bool:
    functions = (getattr(hook, "func", hook) for hook in hooks)
    return any(not (getattr(f, "__module__", "") or "").startswith(_BLIND_HOOKS) for f in functions)
