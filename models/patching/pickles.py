"""How a pickle names a patched model's forwards, so that their classes are free to move."""

import sys
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_MODELS = "prefillkit.models."
#: Pickles hold these keys, so none may change or go.
_KINDS = {
    "outer model": "patching.outer:OuterModel",
    "linear": "linear.dense:FastLinear",
    "matmuls": "linear.matmuls:Fp32Matmuls",
    "experts": "linear.stacked:FusedExperts",
    "int8 weight": "linear.int8:Int8Weight",
    "int8 linear": "linear.int8:Int8Linear",
    "int8 experts": "linear.int8:Int8Experts",
    "int8 quantizer": "quantizing.quantizer:Int8Quantizer",
    "decoder": "qwen3_5.decoder:FusedDecoder",
    "gated delta": "qwen3_5.linear_attention:FusedForward",
    "attention": "qwen3_5.full_attention:FusedAttention",
    "n-grams": "qwen3_5.ngrams:BranchingNgrams",
    "norm": "qwen3_5.norms:FusedNorm",
    "plain norm": "qwen3_5.norms:FusedPlainNorm",
    "gated norm": "qwen3_5.norms:FusedGatedNorm",
    "mlp": "qwen3_5.mlp:FusedMlp",
    "v4 decoder": "deepseek_v4.decoder:SparseDecoder",
    "v4 layer": "deepseek_v4.layers:FusedLayer",
    "v4 attention": "deepseek_v4.layers:SparseAttention",
    "v4 hyper head": "deepseek_v4.connections:FusedHead",
    "v4 experts": "deepseek_v4.experts:LoopedExperts",
}
#: Releases up to 0.4 pickled classes by name. These are the names that have moved since.
_MOVED = {
    "prefillkit._linear:Fp32Linear": _KINDS["linear"],
    "prefillkit._norms:FusedGatedNorm": _KINDS["gated norm"],
    "prefillkit._norms:FusedMlp": _KINDS["mlp"],
    "prefillkit._norms:FusedNorm": _KINDS["norm"],
    "prefillkit._qwen_layer:FusedForward": _KINDS["gated delta"],
    "prefillkit.models.deepseek_v4.layers:SparseDecoder": _KINDS["v4 decoder"],
    "prefillkit.models.linear:DifferentiableLinear": _KINDS["linear"],
    "prefillkit.models.linear:Fp32Linear": _KINDS["linear"],
    "prefillkit.models.matmuls:Fp32Matmuls": _KINDS["matmuls"],
    "prefillkit.models.qwen3_5.fuse:before_decoder": "qwen3_5.migration:migrate",
    "prefillkit.models.qwen3_5.norms:FusedMlp": _KINDS["mlp"],
}


def kind_of(forward: object) -> str:
    path = f"{type(forward).__module__}:{type(forward).__name__}".removeprefix(_MODELS)
    return {path: kind for kind, path in _KINDS.items()}[path]


def restore_forward(kind: str) -> object:
    """The one name of prefillkit's that the pickle of a patched model holds."""
    if kind not in _KINDS:
        raise ValueError(f"a later release of prefillkit pickled this model's {kind!r}: upgrade")
    return object.__new__(resolve_name(_MODELS + _KINDS[kind]))


restore_forward.__module__ = "prefillkit"


class PickledByKind:
    """For an object of ours whose attributes are all its state."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return restore_forward, (kind_of(self),), state


def moved_names(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that names have moved out of."""
    return partial(_moved, module)


def remove_old_hook(decoder: object) -> None:
    if handle := vars(decoder).pop("_prefillkit_hook", None):
        handle.remove()


def _moved(module: str, name: str) -> Any:
    if (path := _MOVED.get(f"{module}:{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(_MODELS + path)


def _restore_modules(*names: str) -> None:
    for name in map("prefillkit.{}".format, names):
        sys.modules[name] = module = ModuleType(name)
        vars(module)["__getattr__"] = moved_names(name)


_restore_modules("_linear", "_norms", "_qwen_layer", "models.matmuls")
