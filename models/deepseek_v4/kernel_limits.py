"""Whether a step runs on its kernel. If not, the stock code does, or plain torch for attention."""

from collections.abc import Hashable

from torch import Tensor, nn

from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.entry_point import EntryPoint
from ..backends import refusal, runs_cpu_kernels
from ..patching.derivatives import suit_kernels
from ..patching.stand_in import fallbacks_of

#: The backends that serve each kind of accelerator.
_BACKENDS = {"cuda": {"cuda", "triton"}, "npu": {"ascend"}}


def is_served(entry: EntryPoint, module: nn.Module, x: Tensor, **sizes: Hashable) -> bool:
    """A refusal is told only where the operator has a kernel for that kind of device."""
    reason = refusal(x.device, entry, dtype=x.dtype, **sizes)
    if reason and _BACKENDS.get("cuda" if x.is_cuda else x.device.type, set()) & entry.takes.keys():
        message = f"prefillkit runs {entry.operator} in plain torch because of {reason}"
        fallbacks_of(module).tell(message)
    return not reason


def replaces_stock(entry: EntryPoint, module: nn.Module, *tensors: Tensor, **sizes: int) -> bool:
    """For a step whose stock code is better to train, except on the CPU."""
    if not suit_kernels(*tensors):
        return False
    if all(map(runs_cpu_kernels, tensors)):
        return True
    return (
        all(each.device == tensors[0].device for each in tensors)
        and not (module.training or gradients.wanted(*tensors))
        and is_served(entry, module, tensors[0], **sizes)
    )
