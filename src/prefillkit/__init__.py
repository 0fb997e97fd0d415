"""Fused prefill kernels and context parallelism for Qwen3.5 and DeepSeek-V4."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from . import _run as _run  # Before torch.
from . import ops
from ._patch import patch, unpatch
from ._quantize import quantize
from .models.patching.fallbacks import FallbackError, FallbackWarning
from .models.patching.pickles import restore_forward as restore_forward
from .models.versions import check_transformers_version

__version__ = version("prefillkit")
__all__ = ["FallbackError", "FallbackWarning", "__version__", "ops", "patch", "quantize", "unpatch"]
_NEED_TRANSFORMERS = {
    "Int8Config": ".models.quantizing.config",
    "PrefixCache": ".models.prefixes.store",
    "forward_branches": ".models.prefixes.branches",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `import prefillkit` does not load torch.distributed's mesh, or
    # transformers.
    if name in _NEED_TRANSFORMERS:
        check_transformers_version()
        return getattr(import_module(_NEED_TRANSFORMERS[name], __name__), name)
    if name not in ("compat", "distributed"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)
