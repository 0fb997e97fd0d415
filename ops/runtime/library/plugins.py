"""Finding the plugin wheel that serves a device.

A plugin is a package that holds `libprefillkit_<backend>.so`. Its entry point in the group
`prefillkit.plugins` is named for its toolkit and version, such as `cu13` or `cann91`. A plugin of
any release from 0.4 loads, and serves the operators that it has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from .backend import Backend

_BACKEND_OF_TOOLKIT = {"cu": "cuda", "cann": "ascend"}
_OLDEST_ABI = 3
_Loaded = TypeVar("_Loaded", bound=Backend)


@dataclass(frozen=True)
class Plugin:
    variant: str
    package: str
    version: str

    @property
    def backend(self) -> str | None:
        return _backend_of(self.variant)

    def custom_opp_path(self) -> Path | None:
        """Its entry for ASCEND_CUSTOM_OPP_PATH, or None if it has no ACLNN operators."""
        package = Path(str(files(self.package) / "opp"))
        return package if (package / "op_api/lib/libcust_opapi.so").is_file() else None

    def load(self, open_library: Callable[[Path], _Loaded]) -> _Loaded:
        path = Path(str(files(self.package) / f"libprefillkit_{self.backend}.so"))
        label = f"prefillkit-{self.variant} {self.version}"
        try:
            backend = open_library(path)
        except OSError as error:
            raise RuntimeError(f"{label} is installed but does not load: {error}") from error
        backend.project = f"prefillkit-{self.variant}"
        if backend.abi_version < _OLDEST_ABI:
            raise RuntimeError(
                f"{label} has ABI {backend.abi_version}, expected {_OLDEST_ABI} or later. "
                f"Run: pip install -U {backend.project}"
            )
        return backend


def _backend_of(variant: str) -> str | None:
    return _BACKEND_OF_TOOLKIT.get(variant.rstrip("0123456789"))


def installed_plugins() -> list[Plugin]:
    return [
        Plugin(entry.name, entry.module, entry.dist.version if entry.dist else "unknown")
        for entry in metadata.entry_points(group="prefillkit.plugins")
    ]


def find_plugin(variant: str) -> Plugin:
    """The plugin for torch's own toolkit `variant`, or else the only one for that device."""
    backend = _backend_of(variant)
    candidates = [plugin for plugin in installed_plugins() if plugin.backend == backend]
    matching = [plugin for plugin in candidates if plugin.variant == variant]
    if matching or len(candidates) == 1:
        return (matching or candidates)[0]
    raise RuntimeError(
        f"prefillkit's {backend} kernels for {variant} are not installed. "
        f'Run: pip install "prefillkit[{variant}]"'
    )
