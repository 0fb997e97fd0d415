"""An empty tensor can have any size on its other axes. Such calls must still end at once."""

import itertools

import pytest
import torch

from prefillkit import compat, ops
from prefillkit.ops.gated_norm import gated_norm

SIZES = (0, 1, 2**24, 2**30, 2**58)


def blank(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def scan_back(batch, tokens, heads):
    q, v = blank(batch, tokens, 1, 1).requires_grad_(), blank(batch, tokens, heads, 1)
    out = ops.chunk_gated_delta_rule(q, q, v, v[..., 0], v[..., 0])[0]
    return torch.autograd.grad(out, q, out.detach())


def convolve_back(batch, tokens, size):
    x, dims = blank(batch, tokens, size).requires_grad_(), {"q_dim": size, "k_dim": 0, "v_dim": 0}
    q = ops.causal_conv1d_qkv(x, blank(size, 2), **dims, head_dim=size or 1)[0]
    return torch.autograd.grad(q, x, q.detach())


def convolve(batch, tokens, size):
    x, dims = blank(batch, tokens, size), {"q_dim": size, "k_dim": 0, "v_dim": 0}
    return ops.causal_conv1d_qkv(x, blank(size, 4), **dims, head_dim=size or 1)


def convolve_plainly(batch, tokens, size):
    return compat.causal_conv1d_fn(blank(batch, size, tokens), blank(size, 4))


def scan(batch, tokens, heads):
    q, v, g = (
        blank(batch, tokens, 1, 1),
        blank(batch, tokens, heads, 1),
        blank(batch, tokens, heads),
    )
    return ops.chunk_gated_delta_rule(q, q, v, g, g)


def update(batch, tokens, heads):
    q, v, g = (
        blank(batch, tokens, 1, 1),
        blank(batch, tokens, heads, 1),
        blank(batch, tokens, heads),
    )
    pool, slots = (
        torch.empty(0, heads, 1, 1),
        blank(batch, dtype=torch.int32) - 1 if batch < 2 else None,
    )
    return ops.gated_delta_rule_update(
        q, q, v, g, g, pool, state_v_first=False, state_indices=slots
    )


def quantise(experts, rows, columns):
    rows = rows // 128 * 128 * bool(experts)
    counts = torch.tensor([rows]).expand(experts) if experts != 2**24 else [rows]
    return ops.fused_transpose_split_quant(blank(rows, columns), counts)


def attend(batch, tokens, heads):
    q, k = blank(batch, tokens, heads, 16).requires_grad_(), blank(batch, tokens, heads or 1, 16)
    out = ops.causal_attention(q, k if heads else k[:, :, :0], k if heads else k[:, :, :0])
    return torch.autograd.grad(out, q, out.detach())


def normalise(batch, rows, size):
    return gated_norm(blank(batch, rows, size), blank(size), None, 1e-6, 0.0)


@pytest.mark.parametrize(
    "call",
    [
        attend,
        convolve,
        convolve_plainly,
        convolve_back,
        scan,
        scan_back,
        update,
        quantise,
        normalise,
    ],
)
def test_a_call_without_elements_returns_or_is_refused(call):
    outcomes = set()
    for sizes in itertools.product(SIZES, repeat=3):
        # torch itself refuses the shapes whose strides would overflow.
        if 0 in sizes and torch.tensor(sizes).clamp_min(1).double().prod() < 2**60:
            try:
                call(*sizes)
                outcomes.add("returned")
            except ValueError as error:
                assert "\n" not in str(error)
                outcomes.add("refused")
    assert outcomes == {"returned", "refused"}
