"""One call of a decoder, or of a model around one, read as transformers reads it."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from ...ops.runtime.library.selection import host_reads

CACHE_NAMES = ("cache", "past_key_values")
#: The arguments that have a value for each token -> the dimension of their batch.
PER_TOKEN = {"input_ids": 0, "inputs_embeds": 0, "ple_input_ids": 0, "position_ids": -2}


def positional_names(module: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)[1:]


def by_name(
    names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """None if there is an argument too many, for which the stock code words the error."""
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return given if len(given) == len(args) + len(kwargs) else None


def tokens_in(given: dict[str, Any]) -> Any:
    return _first(given, "inputs_embeds", "input_ids")


def cache_in(given: dict[str, Any]) -> Any:
    return _first(given, *CACHE_NAMES)


@dataclass(frozen=True)
class Call:
    decoder: Any
    given: dict[str, Any]

    @property
    def config(self) -> Any:
        return self.decoder.config

    @property
    def tokens(self) -> Any:
        return tokens_in(self.given)

    @property
    def cache(self) -> Any:
        """The caller's own."""
        return cache_in(self.given)

    @property
    def mask(self) -> Any:
        return self.given.get("attention_mask")

    @property
    def has_prepared_mask(self) -> bool:
        """One that is not for padding alone."""
        return self.mask is not None and not (isinstance(self.mask, Tensor) and self.mask.ndim == 2)

    @property
    def positions(self) -> Any:
        return self.given.get("position_ids")

    @property
    def attention(self) -> str:
        return self.config._attn_implementation or "eager"

    @property
    def past(self) -> int:
        """How many columns are cached, padding included."""
        if (counter := self.cache) is None:
            return 0
        if self.has_tokens and not host_reads(self.tokens):
            # A linear layer counts on its device, and one that holds keys may on the host.
            layers = getattr(counter, "layers", ())
            counter = next((each for each in layers if hasattr(each, "keys")), counter)
        return int(counter.get_seq_length())

    @property
    def has_tokens(self) -> bool:
        tokens = self.tokens
        return isinstance(tokens, Tensor) and tokens.ndim >= 2 and tokens.numel() > 0

    @property
    def is_device_step(self) -> bool:
        """A decode step on an accelerator. It must read none of its tensors' values on the host."""
        tokens = self.tokens
        return tokens.shape[1] == 1 and self.cache is not None and not host_reads(tokens)

    @property
    def returns_cache(self) -> bool:
        return self.cache is not None or bool(self.option("use_cache"))

    @property
    def needs_cache(self) -> bool:
        """Whether the caller may go on from the cache. Training gets one unasked, and drops it."""
        is_unasked = self.given.get("use_cache") is None and self.cache is None
        return self.returns_cache and not (is_unasked and self.decoder.training)

    def option(self, name: str, default: Any = None) -> Any:
        """An argument that the config has a default for."""
        value = self.given.get(name)
        return getattr(self.config, name, default) if value is None else value

    def changed(self, *dropped: str, **changes: Any) -> "Call":
        kept = {name: value for name, value in self.given.items() if name not in dropped}
        return replace(self, given=kept | changes)


def _first(given: dict[str, Any], *names: str) -> Any:
    for name in names:
        if given.get(name) is not None:
            return given[name]
    return None
