"""Which modules are known to treat each token alone, so that a prompt may be cut anywhere."""

from functools import partial

from torch import Tensor, nn

from ...ops.runtime.torch_private import hooks
from .modules import IDLE_HOOKS, is_stock
from .stand_in import forward_attribute

#: PEFT methods that change what a layer does to each token alone.
ADAPTERS = (
    *("LORA", "ADALORA", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "IA3"),
    *("LN_TUNING", "TRAINABLE_TOKENS"),
)
_PACKAGES = ("prefillkit.", *(f"peft.tuners.{name.lower()}." for name in ADAPTERS))


class TokenwiseHook(partial[Tensor]):
    """A forward hook of ours that treats each token alone."""


def is_blind_to_cuts(module: nn.Module) -> bool:
    """Its children are not looked at. accelerate's wrapper would fetch weights for each chunk."""
    is_known = "forward" not in vars(module) and type(module).__module__.startswith(_PACKAGES)
    return (
        (is_known or is_stock(module))
        and forward_attribute(module) == "forward"
        and not hooks(module, "forward_pre")
        and not hooks(None, "forward")
        and not hooks(None, "forward_pre")
        and all(
            isinstance(hook, TokenwiseHook) or getattr(hook, "__module__", "") == IDLE_HOOKS
            for hook in hooks(module, "forward").values()
        )
    )
