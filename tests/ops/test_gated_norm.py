"""The private kernel behind the patched RMSNorms and MLP gates."""

import pytest
import torch
from torch.nn.functional import silu

from prefillkit.ops.gated_norm import gated_norm

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def norm_inputs(shape, dtype):
    torch.manual_seed(0)
    return tuple((3 * torch.randn(size)).to(dtype) for size in (shape, shape[-1:], shape))


def check_gated_norm(target, x, weight, gate, eps=1e-6, offset=1.0):
    exact = x.double()
    if weight is not None:
        exact = exact * (exact.square().mean(-1, keepdim=True) + eps).rsqrt()
        exact = exact * (weight.double() + offset)
    if gate is not None:
        exact = exact * silu(gate.double())
    with target.running():
        out = gated_norm(x, weight, gate, eps, offset)
    assert out.dtype == x.dtype and out.is_contiguous()
    # One rounding, and the error of the exponential's polynomial.
    number = torch.finfo(x.dtype)
    rtol, atol = number.eps / 2 + 4e-6, number.smallest_normal * number.eps + 1e-30
    torch.testing.assert_close(out.double(), exact, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1,), (3, 31), (2, 3, 33), (701, 128), (5, 5120)], ids=str)
def test_each_output_is_rounded_once(target, dtype, shape):
    x, weight, gate = norm_inputs(shape, dtype)
    check_gated_norm(target, x, weight, gate, offset=0.0)
    check_gated_norm(target, x, weight.float(), None, eps=2.0)
    check_gated_norm(target, x, None, gate)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strided_inputs(target, dtype):
    x, weight, gate = norm_inputs((4, 6, 80), dtype)
    check_gated_norm(target, x[..., :40], weight[::2], gate[..., 40:])
    check_gated_norm(
        target, x[:, :3, ::2], weight[:1].expand(40), gate[:1, :1, :40].expand(4, 3, 40)
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_extreme_values_stay_in_their_rows(target, dtype):
    x, weight, gate = norm_inputs((6, 40), dtype)
    x[0], x[1, 3], x[2, 39] = 0, torch.nan, torch.inf
    gate[3, :5] = torch.tensor([-1000, 200, torch.inf, -torch.inf, torch.nan])
    x[4] = 60000
    check_gated_norm(target, x, weight, gate)


def test_the_check_catches_a_wrong_result(target, monkeypatch):
    run = target.backend.run
    monkeypatch.setattr(
        target.backend, "run", lambda e, args, d: (setattr(args, "eps", 1e-2), run(e, args, d))
    )
    with pytest.raises(AssertionError, match="not close"):
        check_gated_norm(target, *norm_inputs((8, 128), torch.bfloat16))


def test_mismatched_tensors_are_refused():
    x, weight, gate = norm_inputs((4, 8), torch.float32)
    for wrong, message in (
        ((weight[:7], gate), "weight has size 7"),
        ((weight, gate[:3]), "gate has size 3"),
        ((weight, gate.half()), "one dtype"),
    ):
        with pytest.raises(ValueError, match=message):
            gated_norm(x, *wrong, 1e-6, 0.0)


def test_the_registration():
    torch.library.opcheck(gated_norm, (*norm_inputs((2, 3, 8), torch.bfloat16), 1e-6, 1.0))
