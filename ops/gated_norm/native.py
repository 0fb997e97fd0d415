"""The gated norm's registered operator, and its call into the C ABI."""

from torch import Tensor

from ..runtime.library.backend import Backend
from ..runtime.library.limits import HALVES, Takes
from ..runtime.library.selection import backend_for
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint(
    "pk_private_gated_norm",
    __file__,
    cuda=Takes(),
    ascend=Takes(HALVES, normalised_width=range(7169)),
)


def _allocate(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def rows(backend: Backend, tensor: Tensor) -> Tensor:
    return backend.readable(tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1]))


def _kernel(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    backend, out = backend_for(x.device), _allocate(x)
    ENTRY(
        backend,
        x.device,
        x=rows(backend, x),
        weight=weight,
        gate=None if gate is None else rows(backend, gate),
        eps=eps,
        weight_offset=weight_offset,
        out=out.view(x.shape[:-1].numel(), x.shape[-1]),
    )
    return out


gated_norm = register("_gated_norm", _kernel, _allocate)
