"""How far an attention's output is from the exact one."""

from torch import Tensor

from .case import BF16, FP16, FP32, Mismatch, worst

_TOLERANCES = {BF16: 6e-3, FP16: 1e-3, FP32: 1e-5}
_INT8_TOLERANCE = 2.5e-2
#: Past this, the rounding of a logit in fp32 shows, and the tolerance grows with the largest.
_LARGE_LOGIT, _PER_LOGIT = 20, 5e-7


def attention_error(out: Tensor, exact: Tensor, largest_logit: float, int8: bool = False) -> float:
    """The worst head's share of the tolerance, for [T, H, D]."""
    if out[~exact.any(2)].any():
        raise Mismatch("a head that sees nothing has an output that is not zero")
    tolerance = _TOLERANCES[out.dtype] + _PER_LOGIT * largest_logit * (largest_logit > _LARGE_LOGIT)
    tolerance = _INT8_TOLERANCE if int8 else tolerance
    errors, norms = (t.square().sum((0, 2)).sqrt() for t in (out.double() - exact, exact))
    return worst((errors / norms / tolerance)[norms != 0])
