"""The gated norm's registered operator, and its call into the C ABI."""

from torch import Tensor

from ..runtime.library.limits import HALVES, Takes
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

_ON_ASCEND = Takes(HALVES, normalised_width=range(7169), sigmoid=False)
ENTRY = EntryPoint("pk_private_gated_norm", __file__, cuda=Takes(sigmoid=False), ascend=_ON_ASCEND)


def flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _kernel(
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    sigmoid: bool,
) -> Tensor:
    out = x.new_empty(x.shape)
    tensors = {"x": flat(x), "weight": weight, "gate": flat(gate), "out": flat(out)}
    options = {"eps": eps, "weight_offset": weight_offset, "sigmoid": sigmoid}
    ENTRY(x.device, rows=("x", "gate"), **options, **tensors)
    return out


gated_norm = register("_gated_norm", _kernel)
