"""The checks that the chunked rule and the update share."""

from typing import Any

from torch import Tensor

from ..runtime.pytorch import checks
from ..runtime.pytorch.checks import ANY_FLOATS, FLOATS

_MAX_HEAD_SIZE = 256


def state_shape(q: Tensor, v: Tensor, v_first: bool | None) -> tuple[int, int, int]:
    heads, key_size, value_size = v.shape[2], q.shape[3], v.shape[3]
    return (heads, value_size, key_size) if v_first else (heads, key_size, value_size)


def checked_tokens(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, l2norm: bool
) -> dict[str, Any]:
    """Check the per-token inputs, and return them as the operators take them."""
    checks.check_input("q", q, FLOATS, None, ("B", "T", "Hk", "K"))
    device, dtypes, (batch, tokens, key_heads, key_size) = q.device, (q.dtype,), q.shape
    checks.check_input("k", k, dtypes, device, (batch, tokens, key_heads, key_size))
    checks.check_input("v", v, dtypes, device, (batch, tokens, "Hv", "V"))
    heads = v.shape[2]
    if key_heads == 0 or heads == 0 or heads % key_heads:
        raise ValueError(f"v has {heads} heads, expected a positive multiple of q's {key_heads}")
    for name, size in (("q", key_size), ("v", v.shape[3])):
        if not 1 <= size <= _MAX_HEAD_SIZE:
            raise ValueError(f"{name} has head size {size}, expected 1 to {_MAX_HEAD_SIZE}")
    checks.check_input("g", g, ANY_FLOATS, device, (batch, tokens, heads))
    checks.check_input("beta", beta, ANY_FLOATS, device, (batch, tokens, heads))
    checks.check_bool("use_qk_l2norm_in_kernel", l2norm)
    return {
        "q": q,
        "k": k,
        "v": v,
        "g": checks.narrowed(g),
        "beta": checks.narrowed(beta),
        "scale": checks.as_scale(scale, key_size),
        "use_qk_l2norm_in_kernel": l2norm,
    }


def checked_gates(
    v: Tensor,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> dict[str, Any]:
    """Check how g and beta are to be computed, and return that as the operators take it."""
    checks.check_bool("use_gate_in_kernel", use_gate_in_kernel)
    checks.check_bool("use_beta_sigmoid_in_kernel", use_beta_sigmoid_in_kernel)
    checks.check_bool("allow_neg_eigval", allow_neg_eigval)
    if not use_gate_in_kernel:
        checks.refuse_without("use_gate_in_kernel=True", A_log=A_log, dt_bias=dt_bias)
    elif A_log is None:
        raise ValueError("use_gate_in_kernel is set, so g and A_log are expected")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is set, but it needs use_beta_sigmoid_in_kernel=True")
    for name, per_head in (("A_log", A_log), ("dt_bias", dt_bias)):
        if per_head is not None:
            checks.check_input(name, per_head, ANY_FLOATS, v.device, (v.shape[2],))
    return {
        "A_log": None if A_log is None else checks.narrowed(A_log),
        "dt_bias": None if dt_bias is None else checks.narrowed(dt_bias),
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
    }
