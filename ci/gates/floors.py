"""The committed speed floors."""

import sys
from dataclasses import dataclass
from math import inf
from pathlib import Path

from ..toml import read_toml
from .report import GateError

FLOORS = Path(__file__).with_name("floors.toml")
_VERSION = 1
_OPERATORS = ("delta", "update", "conv", "quant")


@dataclass(frozen=True)
class Floor:
    share: float
    #: The target whose floor this is. Another than the one asked for means that it was not timed.
    source: str


class Floors:
    def __init__(self, path: Path = FLOORS) -> None:
        try:
            self._targets = read_toml(path)
        except ValueError as error:
            raise GateError(error) from error
        self._path = path
        if (version := self._targets.pop("version", None)) != _VERSION:
            raise GateError(f"{path} has version {version!r}, expected {_VERSION}")
        for target, entries in self._targets.items():
            if not isinstance(entries, dict):
                raise GateError(f"{path}: {target} is {entries!r}, expected a table of floors")
            # Only a warning, so that a file that an earlier release read still opens.
            for key, value in entries.items():
                if slip := self._slip(target, key, value):
                    print(f"warning: {slip}", file=sys.stderr)

    def _slip(self, target: str, key: str, value: object) -> str | None:
        label = f"{self._path}: {target}.{key}"
        if key == "same_as":
            if not isinstance(value, str) or value not in self._targets:
                return f"{label} is {value!r}, expected one of {', '.join(self._targets)}"
        elif key not in _OPERATORS:
            return f"{label} is unknown, expected same_as or {', '.join(_OPERATORS)}"
        elif isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < inf:
            return f"{label} is {value!r}, expected a number above 0, such as 0.25"
        return None

    def find(self, target: str, workload: str) -> Floor | None:
        """The target's own floor, or else that of the target which it is the `same_as`."""
        operator = workload.partition("/")[0]
        for source in (target, str(self._targets.get(target, {}).get("same_as"))):
            if (share := self._targets.get(source, {}).get(operator)) is not None:
                if slip := self._slip(source, operator, share):
                    raise GateError(slip)
                return Floor(share, source)
        return None
