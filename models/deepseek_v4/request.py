"""The arguments of one call of a DeepseekV4Model, read as its forward reads them."""

from dataclasses import dataclass
from typing import Any

CACHE_NAMES = ("cache", "past_key_values")


@dataclass(frozen=True)
class Request:
    config: Any
    given: dict[str, Any]

    @property
    def tokens(self) -> Any:
        return self._first("inputs_embeds", "input_ids")

    @property
    def cache(self) -> Any:
        return self._first(*CACHE_NAMES)

    def option(self, name: str, default: bool = False) -> Any:
        value = self.given.get(name)
        return getattr(self.config, name, default) if value is None else value

    def _first(self, *names: str) -> Any:
        return next((self.given[name] for name in names if self.given.get(name) is not None), None)
