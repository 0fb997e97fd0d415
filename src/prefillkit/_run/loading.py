"""Patching each model that `from_pretrained` returns."""

import sys
from functools import wraps
from typing import Any

from .._patch import patch


def patch_on_loading(base: Any) -> None:
    """`base` is transformers' PreTrainedModel, which the Auto classes and pipelines call."""
    load = base.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        name = type(model).__name__
        try:
            patch(model)
        except (ValueError, RuntimeError) as refusal:
            news = f"left {name} as it is: {refusal}"
        else:
            news = f"patched {name}"
        # In one write, so that the ranks' lines do not mix.
        print(f"prefillkit {news}\n", end="", file=sys.stderr)
        return loaded

    base.from_pretrained = classmethod(from_pretrained)
