"""Every private name of torch that the package uses. Any release of torch may rename one.

A missing one never breaks the import. Either something slower takes its place, or only the feature
that needs it raises.
"""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterator
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as hook_registry

#: Those that this torch lacks. With any, replay is off.
MISSING: list[str] = []


def _find(name: str, otherwise: object = None) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"this needs torch.{name}, which torch {torch.__version__} lacks")

    try:
        return resolve_name(f"torch.{name}")
    except (AttributeError, ImportError):
        MISSING.append(name)
        return otherwise or refuse


# What torch.compile's own code compares, allocates and slices tensors with, past the dispatcher.
TensorGuards = _find("_C._dynamo.guards.TensorGuards")
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
reinterpret_tensor = _find("_C._dynamo.guards._reinterpret_tensor")
increment_version = _find("_C._increment_version")
tree_leaves, tree_map_only = (
    _find("utils._pytree.tree_leaves"),
    _find("utils._pytree.tree_map_only"),
)
without_subclasses = _find("_C.DisableTorchFunctionSubclass")
promise = _find("_check")

FunctionalTensorMode = _find("_subclasses.functional_tensor.FunctionalTensorMode")
get_base = _find("_higher_order_ops.auto_functionalize.get_base")
add_batch_dim, remove_batch_dim = _find("_add_batch_dim"), _find("_remove_batch_dim")
# Without these two, torch itself refuses what they would have found.
is_batched = _find("_C._functorch.is_legacy_batchedtensor", lambda _: False)
in_torch_func = _find("_C._are_functorch_transforms_active", lambda: False)
is_tracing = _find("_C._is_tracing", _find("jit.is_tracing"))
takes_saving_hooks = _find("_C._autograd._saved_tensors_hooks_is_enabled")
innermost_saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
assert_async, grouped_mm = _find("_assert_async"), _find("_grouped_mm")
int_mm = _find("_int_mm")
has_avx512 = _find("cpu._is_avx512_supported", lambda: False)
has_avx512_bf16 = _find("cpu._is_avx512_bf16_supported", lambda: False)
has_vnni = _find("cpu._is_vnni_supported", lambda: False)
has_amx = _find("cpu._is_amx_tile_supported", lambda: False)

_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_function_modes = _find("_C._is_torch_function_mode_enabled")
_profiles = _find("_C._autograd._profiler_enabled")
_find("autograd.profiler._is_profiler_enabled")
_find("autograd.forward_ad._current_level")


def is_observed() -> bool:
    """Whether something expects to see the registered operator. Only replay may ask."""
    by_mode = _dispatch_modes() or _function_modes() or in_torch_func() or is_tracing()
    by_profiler = _profiles() or profiler._is_profiler_enabled
    return bool(by_mode or by_profiler or forward_ad._current_level >= 0)


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation may be on, as it is inside torch.func.jvp."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    # In torch 2.10, the function is true under torch.compile too. Later ones lack the flag.
    return getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())


def may_break_graph() -> bool:
    """Whether `torch.compile` was called without `fullgraph=True`."""
    try:
        translator = resolve_name("torch._dynamo.symbolic_convert:InstructionTranslator")
        return not translator.current_tx().one_graph
    except (ImportError, AttributeError):
        return False


def onednn_has(dtype: str) -> bool:
    """For "bf16" or "fp16". A torch that was built without oneDNN lacks the query too."""
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported", lambda: False)())


def calls_in_progress() -> Iterator[tuple[Any, dict[str, Any]]]:
    """The modules that this thread is within, innermost first, and the keywords of each call."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        own = frame.f_locals if frame.f_code.co_name in ("_call_impl", "forward") else {}
        if isinstance(own.get("self"), nn.Module) and "kwargs" in own:
            yield own["self"], own["kwargs"]


def is_compiled_in_place(layer: nn.Module) -> bool:
    return getattr(layer, "_compiled_call_impl", None) is not None


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def cuda_stream(device: torch.device) -> int:
    # The public function builds an object each time.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(device.index) if raw else torch.cuda.current_stream(device).cuda_stream)


def version_of(tensor: Tensor) -> int:
    return tensor._version


def own_parameters(layer: nn.Module) -> dict[str, Any]:
    return layer._parameters


def sharing_all_but_parameters(layer: nn.Module) -> nn.Module:
    """A shallow copy, in which a parameter can be replaced without changing `layer`."""
    twin = copy.copy(layer)
    twin._parameters = dict(layer._parameters)
    return twin


def own_buffers(layer: nn.Module) -> dict[str, Any]:
    return layer._buffers


def own_modules(layer: nn.Module) -> dict[str, Any]:
    return layer._modules


def set_members(layer: nn.Module, parameters: dict[str, Any], modules: dict[str, Any]) -> None:
    layer._parameters, layer._modules = parameters, modules


def hooks(layer: nn.Module | None, kind: str) -> dict[int, Callable[..., Any]]:
    """Of a kind such as "forward_pre". With no layer, those that every module runs."""
    owner, prefix = (hook_registry, "_global") if layer is None else (layer, "")
    found: dict[int, Callable[..., Any]] = getattr(owner, f"{prefix}_{kind}_hooks")
    return found


def has_hooks(layer: nn.Module) -> bool:
    """Spelt out, since a decode step asks this of many modules."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or hook_registry._global_forward_hooks
        or hook_registry._global_forward_pre_hooks
        or hook_registry._global_backward_hooks
        or hook_registry._global_backward_pre_hooks
    )


def keyword_hooks(layer: nn.Module) -> list[Callable[..., Any]]:
    return [layer._forward_pre_hooks[key] for key in layer._forward_pre_hooks_with_kwargs]
