"""Changing a model that vLLM has built and is about to load, one independent part at a time.

A part is a module here, with these names:

    NAME                        What the log calls its layers.
    find(model, config)         The layers on which it gains. It changes nothing.
    check(layer, config, compares)
                                Raises if it cannot take them, or differs from vLLM's own code.
    install(layer, config)      Only assigns, and so cannot fail half way.
"""

from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from .. import __version__
from . import sampling


class Fusion:
    """Make it before the model is built."""

    def __init__(self, config: Any, is_tested: bool) -> None:
        self._config, self._compares = config, not is_tested
        self._parts = ["delta_rule"]
        if config.device_config.device_type == "cpu":
            self._parts += ["attention", "linear", "experts"]
            # If this fails, `apply` meets the same error, and reports it.
            with suppress(Exception):
                import_module(".attention", __package__).register()
            if config.speculative_config is not None:
                sampling.mend()

    def apply(self, model: Any) -> str:
        """Returns what it did, for the log."""
        text, replaced, left = getattr(model, "language_model", model), [], ""
        for name in self._parts:
            try:
                part = import_module(f".{name}", __package__)
                if not (layers := part.find(text, self._config)):
                    continue
                with torch.no_grad():
                    part.check(layers[0], self._config, self._compares)
            except Exception as error:
                left += f"; it left the {name.replace('_', ' ')} part to vLLM, because of {error!r}"
                continue
            for layer in layers:
                part.install(layer, self._config)
            replaced.append(f"{len(layers)} {part.NAME}")
        done = f"{__version__} replaced {', '.join(replaced) or 'no'} layers"
        # vLLM finds a compiled graph on disk by its config, and must not find the stock model's.
        # A part of the model may be compiled under a copy of the config.
        copies = (m.vllm_config for m in model.modules() if "vllm_config" in vars(m))
        for config in (self._config, *copies):
            config.additional_config = config.additional_config | {"prefillkit": done}
        return done + left
