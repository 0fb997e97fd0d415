"""Reading ci/variants.toml."""

import platform
import re
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from .toml import read_toml

_MATRIX = Path(__file__).with_suffix(".toml")
_FORMAT = 1
_SECTIONS = ("machines", "supported", "variants")
_TYPE_NAMES: dict[object, str] = {
    str: "text in quotes",
    int: "a whole number",
    tuple[str, ...]: "a list of texts in quotes",
    dict[str, str]: "a table of texts in quotes",
}
#: The names by which the core knows each backend's wheels, and the facts that their builds need.
_BACKENDS = {
    "cpu": ("cpu", ()),
    "cuda": ("cu[0-9]+", ("toolkit", "conda", "architectures")),
    "ascend": ("cann[0-9]+", ("toolkit",)),
}


@dataclass(frozen=True)
class Variant:
    name: str
    backend: str
    most_kib: int
    requires: tuple[str, ...] = ()
    toolkit: str = ""
    conda: tuple[str, ...] = ()
    image: str = ""
    manylinux: str = "manylinux_2_28"
    architectures: tuple[str, ...] = ()
    license: str = "Apache-2.0"
    test_image: str = ""
    torch: dict[str, str] = field(default_factory=dict, hash=False)
    torch_index: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def companions(self) -> list[str]:
        """What the plugin needs beside it, also on a machine where its extra leaves that out."""
        return [each.partition(";")[0] for each in self.requires]

    @property
    def is_plugin(self) -> bool:
        return self.backend != "cpu"

    @property
    def project(self) -> str:
        return f"prefillkit-{self.name}" if self.is_plugin else "prefillkit"


@dataclass(frozen=True)
class Machine:
    name: str
    compiler: tuple[str, ...]
    sysroot: str
    runner: str

    @property
    def triple(self) -> str:
        """The prefix of the compiler's programs."""
        return f"{self.name}-conda-linux-gnu"


@dataclass(frozen=True)
class Supported:
    name: str
    python: str
    torch: str


_Entry = TypeVar("_Entry", Variant, Machine, Supported)


def _fact(label: str, expected: object, fact: object) -> Any:
    """Strict, because 3.10 without quotes is 3.1, and a text in place of a list is its letters."""
    if isinstance(fact, list):
        if expected == tuple[str, ...] and all(isinstance(each, str) for each in fact):
            return tuple(fact)
    elif isinstance(fact, dict):
        if expected == dict[str, str] and all(isinstance(each, str) for each in fact.values()):
            return fact
    elif type(fact) is expected:
        return fact
    raise ValueError(f"{label} is {fact!r}, expected {_TYPE_NAMES[expected]}")


def _is_required(key: Field[Any]) -> bool:
    return key.default is MISSING and key.default_factory is MISSING


def _entry(kind: type[_Entry], label: str, name: str, facts: object) -> _Entry:
    if not isinstance(facts, dict):
        raise ValueError(f"{label} is {facts!r}, expected a table")
    # Earlier files may have it.
    facts.pop("since", None)
    known = {each.name: each for each in fields(kind)[1:]}
    if unknown := [key for key in facts if key not in known]:
        raise ValueError(f"{label} has {unknown[0]!r}, expected only {', '.join(known)}")
    if lacking := [key for key, each in known.items() if _is_required(each) and key not in facts]:
        raise ValueError(f"{label} lacks {', '.join(lacking)}")
    return kind(name, **{k: _fact(f"{label}.{k}", known[k].type, v) for k, v in facts.items()})


def _section(section: str, kind: type[_Entry]) -> dict[str, _Entry]:
    matrix = read_toml(_MATRIX)
    if (found := matrix.pop("format", None)) != _FORMAT:
        raise ValueError(f"{_MATRIX} has format {found!r}, expected {_FORMAT}")
    if unknown := [key for key in matrix if key not in _SECTIONS]:
        raise ValueError(f"{_MATRIX} has {unknown[0]!r}, expected only {', '.join(_SECTIONS)}")
    entries = matrix.get(section)
    if not entries or not isinstance(entries, dict):
        raise ValueError(f"{_MATRIX} has no entries under [{section}]")
    return {
        name: _entry(kind, f"{_MATRIX}: {section}.{name}", name, facts)
        for name, facts in entries.items()
    }


def _require_buildable(variant: Variant) -> None:
    label, backend = f"{_MATRIX}: variants.{variant.name}", variant.backend
    if backend not in _BACKENDS:
        raise ValueError(f"{label}.backend is {backend!r}, expected one of {', '.join(_BACKENDS)}")
    pattern, needed = _BACKENDS[backend]
    if not re.fullmatch(pattern, variant.name):
        raise ValueError(f"{label} has the backend {backend}, expected a name like {pattern}")
    if lacking := [key for key in needed if not getattr(variant, key)]:
        raise ValueError(f"{label} lacks {', '.join(lacking)}")
    tables = {"torch": [*_section("supported", Supported)], "torch_index": [*all_machines()]}
    for key, known in tables.items():
        if unknown := [name for name in getattr(variant, key) if name not in known]:
            raise ValueError(f"{label}.{key} has {unknown[0]!r}, expected only {', '.join(known)}")
    # Every plugin embeds its vendor's code, and the SBOM takes that licence from here.
    if variant.is_plugin and not re.fullmatch(r"[\w.+-]+ AND [ -~]+", variant.license):
        raise ValueError(f"{label}.license is {variant.license!r}, expected ours AND the vendor's")


def all_variants() -> dict[str, Variant]:
    variants = _section("variants", Variant)
    for variant in variants.values():
        _require_buildable(variant)
    return variants


def all_machines() -> dict[str, Machine]:
    return _section("machines", Machine)


def supported_ends() -> list[Supported]:
    return list(_section("supported", Supported).values())


def variant_named(name: str) -> Variant:
    variants = all_variants()
    if name not in variants:
        raise ValueError(f"the variant is {name!r}, expected one of {', '.join(variants)}")
    return variants[name]


def this_machine() -> Machine:
    machines, name = all_machines(), platform.machine()
    if name not in machines:
        raise ValueError(f"this machine is {name}, expected one of {', '.join(machines)}")
    return machines[name]
