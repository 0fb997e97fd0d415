"""Prefill context parallelism on torch.distributed.

Only the calls that take or load a model need transformers, and they import it when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ..models.deepseek_v4 import OLDEST_TRANSFORMERS
from ..models.versions import check_transformers_version
from .convolution import cp_causal_conv1d_qkv
from .gated_delta import cp_chunk_gated_delta_rule
from .mesh import init_mesh
from .plan import PrefillPlan, plan_prefill
from .replica import RankMismatchError
from .splitting.pretrained import from_pretrained
from .splitting.supported import parallelize, prepare_trainer, supported_models

if TYPE_CHECKING:
    from .splitting.deepseek_v4.mtp import MtpDraft as MtpDraft
    from .splitting.deepseek_v4.mtp import generate_speculative as generate_speculative

# The lazy names are left out, so that `import *` works without transformers.
__all__ = [
    "PrefillPlan",
    "RankMismatchError",
    "cp_causal_conv1d_qkv",
    "cp_chunk_gated_delta_rule",
    "from_pretrained",
    "init_mesh",
    "parallelize",
    "plan_prefill",
    "prepare_trainer",
    "supported_models",
]


def __getattr__(name: str) -> object:
    if name not in ("MtpDraft", "generate_speculative"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_transformers_version(OLDEST_TRANSFORMERS)
    return getattr(import_module(".splitting.deepseek_v4.mtp", __name__), name)
