"""`patch` and `unpatch`: choosing the layers of a model whose forward is replaced."""

from typing import TypeVar

from torch import nn

from .models.linear import reroute_linears
from .models.qwen3_5.mixer import check_supported
from .models.qwen3_5.norms import fuse_norms
from .models.stand_in import remove_stand_in
from .models.versions import check_transformers_version

_Model = TypeVar("_Model", bound=nn.Module)

_MIXER_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}, expected a torch module")
    return list(model.modules())


def patch(model: _Model) -> _Model:
    """Run a Qwen3.5, Qwen3.5-MoE or Qwen3-Next model's linear attention on the fused operators.

    On the CPU, its RMSNorms and its MLPs' gates are fused too, and its Linear layers take a faster
    matmul where torch picks a slow one. Only this model changes, in place, and its parameters and
    `state_dict` do not. A call that needs gradients runs the stock code, so use `generate` or
    `torch.no_grad()`.
    """
    modules = _modules(model)
    if not (mixers := [m for m in modules if type(m).__name__ in _MIXER_CLASSES]):
        raise ValueError(
            f"{type(model).__name__} has no layer to patch; "
            "expected transformers' Qwen3.5, Qwen3.5-MoE or Qwen3-Next"
        )
    check_transformers_version()
    from .models.qwen3_5.linear_attention import FusedForward

    for mixer in mixers:
        check_supported(mixer)
    for mixer in mixers:
        FusedForward.install(mixer)
    fuse_norms(model)
    reroute_linears(model)
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`. A model that is not patched is left as it is."""
    for module in _modules(model):
        remove_stand_in(module)
    return model
