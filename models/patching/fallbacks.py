"""Telling the user when a call leaves the fast path."""

import warnings
from dataclasses import dataclass, field

import torch


class FallbackWarning(UserWarning):
    """transformers' own code ran in the place of prefillkit's. The message says why."""

    __module__ = "prefillkit"


class FallbackError(RuntimeError):
    """What `patch(model, strict=True)` raises in the place of a `FallbackWarning`."""

    __module__ = "prefillkit"


@dataclass(frozen=True)
class Fallbacks:
    """What one model does about them. Its stand-ins share this, so a cause is told once."""

    strict: bool = False
    told: set[str] = field(default_factory=set)

    def tell(self, message: str) -> None:
        """Call this before the stock code, and before anything changes."""
        if torch.compiler.is_compiling():
            # Imported here, because it loads the compiler.
            from .tracing import tell_while_tracing

            tell_while_tracing(message, self.strict)
        elif message not in self.told:
            tell_now(message, self.strict)
            self.told.add(message)


def tell_now(message: str, strict: bool) -> None:
    if strict:
        raise FallbackError(f"{message}, which patch(model, strict=True) does not allow")
    warnings.warn(message, FallbackWarning, stacklevel=1)
