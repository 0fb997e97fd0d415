"""`patch` and `unpatch`."""

from typing import TypeVar

from torch import nn

from .models import deepseek_v4
from .models.patching.classes import class_name
from .models.patching.pickles import remove_old_hook
from .models.patching.stand_in import remove_stand_in
from .models.plain_values import as_flag
from .models.qwen3_5.classes import REFUSED, is_mixer
from .models.versions import check_transformers_version

_Model = TypeVar("_Model", bound=nn.Module)


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}, expected a torch module")
    return list(model.modules())


def patch(model: _Model, *, strict: bool = False) -> _Model:
    """Run a transformers model's gated delta layers or sparse attention on the fused operators.

    It takes Qwen3.5, Qwen3-Next, Qwen4, their MoE and experimental kinds, LaraMini, OlmoHybrid and
    DeepSeek-V4. Their norms are fused too, on the CPU they take a faster matmul where torch picks a
    slow one, and they train on the same kernels. Only this model changes, in place, and its
    parameters and `state_dict` do not.

    Args:
        strict: raise `FallbackError` where transformers' code would run with a `FallbackWarning`.
    """
    strict = as_flag("strict", strict)
    modules = _modules(model)
    if any(map(deepseek_v4.is_decoder, modules)):
        check_transformers_version(deepseek_v4.OLDEST_TRANSFORMERS)
        from .models.deepseek_v4.fuse import fuse as fuse_deepseek_v4

        fuse_deepseek_v4(model, strict)
        if not any(map(is_mixer, modules)):
            return model
    if not any(map(is_mixer, modules)):
        names = map(class_name, modules)
        reasons = (f"{name} is not supported: {REFUSED[name]}" for name in names if name in REFUSED)
        expected = "expected Qwen3.5, Qwen3-Next, Qwen4, LaraMini, OlmoHybrid or DeepSeek-V4"
        raise ValueError(f"{type(model).__name__} has no layer to patch; {next(reasons, expected)}")
    check_transformers_version()
    # Imported here, because it needs transformers.
    from .models.qwen3_5.fuse import fuse

    fuse(model, strict)
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`. A model that is not patched is left as it is."""
    for module in _modules(model):
        remove_stand_in(module)
        remove_old_hook(module)
    return model
