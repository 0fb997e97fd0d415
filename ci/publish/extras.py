"""Which plugins the core's extras may name.

Anyone can take a name that an index lacks, and one that it has may be a stranger's. So a name
counts as ours only if its plugin is uploaded before the core, or the previous core named it too.
"""

import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..build.wheel import Wheel
from ..steps import ReleaseError
from ..variants import Variant, all_variants, this_machine, variant_named
from .index import Index
from .previous import fetch_previous


def _named_plugins(core: Wheel) -> set[str]:
    requirements = core.metadata().get_all("Requires-Dist", [])
    names = (canonicalize_name(Requirement(each).name) for each in requirements)
    return {name for name in names if name.startswith("prefillkit-")}


def _owned(index: Index, version: str, released: Collection[Variant]) -> set[str]:
    core = Wheel.named(Path(), variant_named("cpu"), version, this_machine().name)
    with tempfile.TemporaryDirectory() as folder:
        previous = fetch_previous(core, index, Path(folder))
        earlier = _named_plugins(replace(core, path=previous)) if previous else ()
    return {*filter(index.has, earlier), *(variant.project for variant in released)}


def extras_to_drop(index: Index, version: str, released: Collection[Variant]) -> tuple[str, ...]:
    owned = _owned(index, version, released)
    plugins = (variant for variant in all_variants().values() if variant.is_plugin)
    return tuple(variant.name for variant in plugins if variant.project not in owned)


def require_owned_extras(index: Index, wheels: Collection[Wheel]) -> None:
    released = [wheel.variant for wheel in wheels]
    for core in (wheel for wheel in wheels if not wheel.variant.is_plugin):
        named = _named_plugins(core)
        if named and (open_names := sorted(named - _owned(index, core.version, released))):
            dropped = ",".join(extras_to_drop(index, core.version, released))
            raise ReleaseError(
                f"the extras of {core.path.name} name {', '.join(open_names)}, which anyone could "
                "own on this index. Release those plugins with it, or build again with: "
                f"ci/nox -s wheels -- --drop-extras={dropped}"
            )
