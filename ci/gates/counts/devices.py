"""A GPU and an NPU, imitated by meta tensors that say that they are on one.

FakeTensor would not do: prefillkit and transformers both take it for a compiler's, and then
choose other code than they run on a device.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from prefillkit.ops.linear import reference

from . import kernels, libraries
from .counter import Counter


@dataclass(frozen=True)
class Device:
    name: str
    #: torch knows "npu" only with torch_npu, so another kind that is not CUDA stands for it.
    type: str
    backend: str
    has_libraries: bool


CUDA = Device("cuda", "cuda", "cuda", has_libraries=True)
NPU = Device("npu", "hpu", "ascend", has_libraries=False)
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


@contextmanager
def imitating(device: Device) -> Iterator[Counter]:
    """Inside, meta tensors are on that device, with the kernels that are declared for it."""
    disguise = _Disguise(torch.device(device.type, 0))
    counter = _Opening(disguise, has_fp8=device.type == "cuda")
    with ExitStack() as stack:
        stack.enter_context(kernels.declared(device.backend, counter))
        stack.enter_context(libraries.imitated(counter, device.has_libraries))
        stack.enter_context(mock.patch("torch.cuda.get_device_capability", lambda _: (9, 0)))
        # They are kept for each device, and these are on none.
        stack.callback(reference._kept_table.cache_clear)
        # A checkpoint would ask the device for its random state.
        stack.enter_context(
            mock.patch("torch.utils.checkpoint._infer_device_type", lambda *_: "cpu")
        )
        with counter, disguise:
            yield counter


def backward(loss: Tensor) -> None:
    """`Tensor.backward` would turn the disguise off until it returns."""
    edge = torch.autograd.graph.get_gradient_edge(loss)
    torch.autograd.backward([edge], [torch.ones_like(loss)])


class _Opening(Counter):  # type: ignore[no-untyped-call]
    """It counts the Python inside our operators too, with any copies that it makes."""

    def __init__(self, disguise: TorchFunctionMode, has_fp8: bool) -> None:
        super().__init__(has_fp8)
        self._disguise = disguise

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "prefillkit":
            with torch._C.DisableTorchFunction():
                # Inside an operator, torch hands these over whole.
                if _is_composite(op):
                    with self:
                        return op._op_dk(_COMPOSITE, *args, **kwargs or {})
                return super().__torch_dispatch__(op, types, args, kwargs)
        # Under "Meta" it has only the function that allocates its results.
        kernel, keys = (
            torch.library.get_kernel(op, "CPU"),
            torch.DispatchKeySet(torch.DispatchKey.CPU),
        )
        with self, self._disguise:
            return kernel.call_boxed(keys, *args, **kwargs or {})


@cache
def _is_composite(op: Any) -> bool:
    has = op.has_kernel_for_dispatch_key
    is_native = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
    return is_native and not has(torch.DispatchKey.CPU)


class _Disguise(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._answers = {
            Tensor.device.__get__: device,
            Tensor.is_cuda.__get__: device.type == "cuda",  # type: ignore[attr-defined]
            Tensor.is_meta.__get__: False,  # type: ignore[attr-defined]
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._answers and args[0].is_meta:
            return self._answers[func]
        if isinstance(asked := (kwargs or {}).get("device"), str) and asked == "meta":
            with _disable_current_modes():
                return func(*args, **kwargs)  # It is on no device, and takes no memory.
        kwargs = {name: self._real(value) for name, value in (kwargs or {}).items()}
        if func is Tensor.to:
            args = tuple(map(self._real, args))
        elif func is Tensor.tolist:
            args = (args[0].cpu(),)
        elif func is torch.nn.functional.scaled_dot_product_attention:
            func = _fused_attention
        elif func is Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            func, args = torch.tensor, args[1:]
        if func in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return func(*args, **kwargs).to(device)
        return func(*args, **kwargs)

    def _real(self, value: object) -> object:
        is_ours = isinstance(value, torch.device) and value.type == self._device.type
        return torch.device("meta") if is_ours else value


def _fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> Any:
    """One launch each way, where meta tensors would take the path that stores every score."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = q.new_zeros(()).masked_fill(~attn_mask, -torch.inf)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, dropout_p, is_causal, attn_mask=attn_mask)[0]
