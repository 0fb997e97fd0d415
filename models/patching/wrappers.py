"""Models as other libraries hand them over."""

from typing import Any

from torch import Tensor, nn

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


def refuse_sharded(model: Any) -> None:
    """Its layers run collectives of their own, which expect the same tokens on all their ranks."""
    has_mesh = getattr(model, "_device_mesh", None) is not None
    if has_mesh or any(_is_distributed(weight) for weight in model.parameters()):
        raise ValueError(
            "the model is already sharded, by transformers' tp_plan or ep_plan, FSDP or the like: "
            "load it whole, and give init_mesh the ranks"
        )


def _is_from(value: object, package: str) -> bool:
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)


def _is_distributed(weight: Tensor) -> bool:
    return _is_from(weight, "torch.distributed.")
