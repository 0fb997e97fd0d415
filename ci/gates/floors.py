"""The speed floors: those in the operators' folders, or else those of a file."""

import sys
from dataclasses import dataclass
from pathlib import Path

from prefillkit.bench.shapes import SHAPES

from ..toml import read_toml
from .report import GateError

#: What a file of each version gates, besides the operators that it gives a floor.
_REQUIRED = {1: {"delta", "update", "conv", "quant"}}
_REQUIRED[2] = _REQUIRED[1] | {"norm", "sparse", "topk", "linear", "packed", "collapse", "expand"}
_REQUIRED[2] |= {"rope", "pool", "call overhead"}
_REQUIRED[3] = _REQUIRED[2] | {"delta_backward", "conv_backward", "norm_backward"}


def _key_of(workload: str) -> str:
    return workload.partition("/")[0]


def _is_share(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 < value <= sys.float_info.max


@dataclass(frozen=True)
class Floor:
    share: float
    #: The target whose floor this is. Another than the one asked for means that it was not timed.
    source: str


class Floors:
    """Each workload's own. A target that has not been timed takes the portable one."""

    gates_calls = True

    def gates(self, target: str, workload: str) -> bool:
        return True

    def find(self, target: str, workload: str) -> Floor | None:
        floors = SHAPES[workload].kind.floors
        return next((Floor(floors[t], t) for t in (target, "cpu:portable") if t in floors), None)


class FloorsFile(Floors):
    """A table for each target, whose keys are what the workloads' names start with."""

    def __init__(self, path: Path) -> None:
        try:
            self._targets = read_toml(path)
        except ValueError as error:
            raise GateError(error) from error
        self._path = path
        self._keys = dict.fromkeys(map(_key_of, SHAPES))
        if (version := self._targets.pop("version", None)) not in [*_REQUIRED]:
            raise GateError(f"{path} has version {version!r}, expected 1 to {max(_REQUIRED)}")
        self._required = _REQUIRED[version]
        self.gates_calls = "call overhead" in self._required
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
        elif key not in self._keys:
            return f"{label} is unknown, expected same_as or {', '.join(self._keys)}"
        elif not _is_share(value):
            return f"{label} is {value!r}, expected a number above 0, such as 0.25"
        return None

    def gates(self, target: str, workload: str) -> bool:
        return _key_of(workload) in self._required or bool(self.find(target, workload))

    def find(self, target: str, workload: str) -> Floor | None:
        """The target's own floor, or else that of the target which it is the `same_as`."""
        operator = _key_of(workload)
        for source in (target, str(self._targets.get(target, {}).get("same_as"))):
            if (share := self._targets.get(source, {}).get(operator)) is not None:
                if slip := self._slip(source, operator, share):
                    raise GateError(slip)
                return Floor(share, source)
        return None
