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

__version__ = version("prefillkit")
__all__ = ["FallbackError", "FallbackWarning", "__version__", "ops", "patch", "quantize", "unpatch"]


def __getattr__(name: str) -> Any:
    # On first use, so that `import prefillkit` does not load torch.distributed's mesh, or
    # transformers.
    if name == "Int8Config":
        return import_module(".models.quantizing.config", __name__).Int8Config
    if name not in ("compat", "distributed"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)
