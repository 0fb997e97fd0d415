"""RMSNorm and a SiLU gate in one pass. Private to `prefillkit.patch`, and for the CPU only."""

import ctypes
from ctypes import c_double, c_int64

import torch
from torch import Tensor

from ..runtime.abi import TensorView, view_of
from ..runtime.registry import register
from ..runtime.selection import backend_for
from . import reference as reference


class GatedNormArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("x", TensorView),
        ("weight", TensorView),
        ("gate", TensorView),
        ("out", TensorView),
        ("eps", c_double),
        ("weight_offset", c_double),
    )


def _allocate(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _kernel(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    backend, out = backend_for(x.device), _allocate(x)
    rows = [
        t if t is None else backend.readable(t.reshape(-1, t.shape[-1])) for t in (x, gate, out)
    ]
    views = map(view_of, (rows[0], weight, *rows[1:]))
    args = GatedNormArgs(ctypes.sizeof(GatedNormArgs), *views, eps, weight_offset)
    backend.run("pk_private_gated_norm", args, x.device)
    return out


register(
    "_gated_norm(Tensor x, Tensor? weight, Tensor? gate, float eps, float weight_offset) -> Tensor",
    _kernel,
    _allocate,
)
#: x * rsqrt(mean(x^2) + eps) * (weight + weight_offset) * silu(gate) along the last axis, rounded
#: once. Without a weight it only gates, and without a gate it only normalises.
gated_norm = torch.ops.prefillkit._gated_norm.default
