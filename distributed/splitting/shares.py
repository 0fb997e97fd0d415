"""Modules of which a rank holds only a share. Their weights must never pass for the whole."""

import sys
import traceback
from dataclasses import dataclass, field

from torch import nn

_ATTRIBUTE = "_prefillkit_share"
#: In PEFT and transformers, these read a `state_dict` only to learn where an adapter's weights go.
_ADAPTER_LOADERS = ("set_peft_model_state_dict", "hotswap_adapter_from_state_dict", "load_adapter")


@dataclass(frozen=True)
class Share:
    """It covers a module's own tensors, and for experts that are dealt out whole, its children."""

    #: Whether no other rank holds it. If not, the ranks with this one's TP rank do.
    is_unique: bool = False
    #: For each parameter that was cut from a loaded one, its contents after that and before.
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)


def share_of(module: nn.Module) -> Share | None:
    return vars(module).get(_ATTRIBUTE)


def mark_share(module: nn.Module, *, is_unique: bool = False) -> Share:
    if (share := share_of(module)) is None:
        share = vars(module)[_ATTRIBUTE] = Share(is_unique)
        module.register_state_dict_pre_hook(_refuse_state_dict)  # type: ignore[no-untyped-call]
    return share


def _refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Every way of saving starts here. `keep_vars` asks for the live tensors, and no saver does."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    if not keep_vars and not any(name in _ADAPTER_LOADERS for name in callers):
        name = prefix.removesuffix(".") or type(module).__name__
        raise RuntimeError(
            f"state_dict is refused, as this rank holds only its share of {name}: save before "
            "parallelize, or keep the original checkpoint. state_dict(keep_vars=True) gives the "
            "share"
        )
