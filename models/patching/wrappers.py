"""Models as other libraries hand them over."""

import sys
from typing import Any

from torch import Tensor, nn

from ...ops.runtime.torch_private import calls_in_progress
from .tokenwise import ADAPTERS


def is_in_layers(adapter_config: Any) -> bool:
    """Whether an adapter is known to need nothing but its layer's input, a token at a time."""
    is_activated = getattr(adapter_config, "alora_invocation_tokens", None)
    return adapter_config.peft_type in ADAPTERS and not is_activated


def inside_peft(model: Any) -> Any:
    """The transformers model in a PeftModel, adapters included. Anything else is returned as is."""
    if not isinstance(model, nn.Module) or not _is_from(model, "peft."):
        return model
    return next((m for m in model.modules() if _is_from(m, "transformers.models.")), model)


def prompt_learning_keywords() -> dict[str, Any] | None:
    """The keywords of the PeftModel that is calling, if it has put virtual tokens in front.

    Nothing else says so: that kind of adapter leaves no trace on the model that it wraps.
    """
    found = None
    # Its `forward` has dropped the positions, which torch's call further out still has.
    for module, keywords in calls_in_progress() if "peft" in sys.modules else ():
        if _is_from(module, "peft.peft_model") and module.active_peft_config.is_prompt_learning:
            found = keywords
    return found


def has_activated_lora(model: nn.Module) -> bool:
    """PEFT switches that on at one place in each row."""
    return any(
        type(variant).__name__.startswith("ALora") and name in layer.active_adapters  # type: ignore[operator]
        for layer in model.modules()
        for name, variant in vars(layer).get("lora_variant", {}).items()
        if not layer.disable_adapters
    )


def is_sharded(model: nn.Module) -> bool:
    """By FSDP or a plan of transformers', so that its layers run collectives."""
    has_units = any(_is_from(module, "torch.distributed.fsdp.") for module in model.modules())
    return has_units or any(map(_is_distributed, model.parameters()))


def refuse_sharded(model: Any) -> None:
    """Its layers run collectives of their own, which expect the same tokens on all their ranks."""
    if getattr(model, "_device_mesh", None) is not None or is_sharded(model):
        raise ValueError(
            "the model is already sharded, by transformers' tp_plan or ep_plan, FSDP or the like: "
            "load it whole, and give init_mesh the ranks"
        )


def _is_from(value: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)


def _is_distributed(weight: Tensor) -> bool:
    return _is_from(weight, "torch.distributed.")
