"""Prefill context parallelism on torch.distributed.

Only `parallelize` and the draft model need transformers, and they import it when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ..models.versions import check_transformers_version
from .collectives import RankMismatchError
from .gated_delta import cp_causal_conv1d_qkv, cp_chunk_gated_delta_rule
from .mesh import init_mesh
from .model_families import parallelize, supported_models
from .plan import PrefillPlan, plan_prefill

if TYPE_CHECKING:
    from ..models.deepseek_v4.speculative import generate_speculative as generate_speculative
    from .models.deepseek_v4.mtp import MtpDraft as MtpDraft

_LAZY_MODULES = {
    "MtpDraft": ".models.deepseek_v4.mtp",
    "generate_speculative": "..models.deepseek_v4.speculative",
}

# The lazy names are left out, so that `import *` works without transformers.
__all__ = [
    "PrefillPlan",
    "RankMismatchError",
    "cp_causal_conv1d_qkv",
    "cp_chunk_gated_delta_rule",
    "init_mesh",
    "parallelize",
    "plan_prefill",
    "supported_models",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_transformers_version()
    return getattr(import_module(_LAZY_MODULES[name], __name__), name)
