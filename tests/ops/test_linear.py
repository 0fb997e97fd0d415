"""The formats by their definitions, the fused calls, and bad input. The cases do the rest."""

import pytest
import torch

from prefillkit.ops import linear as kernels
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.linear import native, reference
from prefillkit.ops.linear.cases import ROUTES
from prefillkit.ops.linear.samples import random_weight
from prefillkit.ops.runtime.library import amx


@pytest.mark.parametrize("linear", [kernels.linear, reference.linear])
def test_fp4_has_the_low_nibble_first_and_a_scale_for_each_32(linear):
    weight = torch.zeros(1, 17, dtype=torch.uint8)
    weight[0, [0, 1, 16]] = torch.tensor([0x71, 0x3D, 0xA5], dtype=torch.uint8)
    values = linear(torch.eye(34), weight.view(torch.int8), torch.tensor([[127, 125]]).byte())
    assert values[:, 0].tolist() == [0.5, 6, -3, 1.5, *[0] * 28, 3 / 4, -1 / 4]


@pytest.mark.parametrize("linear", [kernels.linear, reference.linear])
def test_fp8_has_a_scale_for_each_block(linear):
    weight, scale = torch.ones(129, 130).to(torch.float8_e4m3fn), torch.tensor([[1.0, 3], [5, 7]])
    assert linear(torch.ones(1, 130), weight, scale)[0].tolist() == [134] * 128 + [654]


def test_the_rotation_is_sylvesters():
    signs = [[(-1) ** (row & column).bit_count() for column in range(64)] for row in range(64)]
    assert torch.equal(reference.rotate(torch.eye(64)), torch.tensor(signs) / 8)


@pytest.mark.parametrize("tokens", [3, 40])
def test_int8_is_near_the_floats_and_keeps_a_nan_to_its_token(target, tokens):
    x, weight = torch.randn(tokens, 100), torch.randn(50, 100)
    x[1, 7], x[2] = torch.nan, 0
    with target.running():
        out = kernels.linear(x, *kernels.round_rows(weight))
    assert out[1].isnan().all() and not out[2].any()
    torch.testing.assert_close(out, x @ weight.T, rtol=0, atol=0.5, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_gate_has_the_bits_of_separate_calls(target, dtype):
    x, gate, up = (torch.randn(n, 70).to(dtype) for n in (30, 50, 50))
    x[3, 0] = torch.nan
    with target.running():
        held = kernels.linear(x, up).clamp(-7.3, 7.3), kernels.linear(x, gate).clamp(max=7.3)
        expected = gated_norm(held[0], None, held[1], 0.0, 0.0)
        actual = kernels.gated_linear(x, gate, None, up, None, 7.3)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512",
    reason="torch's int8 matmul is a plain loop",
)
def test_int8_has_the_same_bits_on_the_route_for_amx(monkeypatch):
    x, weights = (
        torch.randn(2, 1030, 70).bfloat16(),
        [random_weight("int8", n, 70) for n in (600, 1)],
    )
    arguments, results = (x, *zip(*weights, strict=True), [torch.randn(600), None]), []
    for has_tiles in (False, True):
        monkeypatch.setattr(amx, "_TORCH_USES_TILES", has_tiles)
        with torch.profiler.profile() as profile:
            results.append(kernels.linears(*arguments))
        assert any(event.name == "aten::_int_mm" for event in profile.events()) == has_tiles
    assert all(map(torch.equal, *results))


def experts(format, dtype, tokens=300, hidden=256, width=128):
    shares, choices = torch.rand(tokens, 6).topk(2)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    weights, scales = zip(*(random_weight(format, 6, *shape) for shape in shapes), strict=True)
    return torch.randn(tokens, hidden).to(dtype), choices, shares, *weights, *scales


@pytest.mark.parametrize(("format", "dtype"), ROUTES)
def test_results_are_the_references_at_any_thread_count(format, dtype):
    arguments, layer = experts(format, dtype), random_weight(format, 900, 256)
    results, before = [], torch.get_num_threads()
    for threads in (1, 5):
        torch.set_num_threads(threads)
        rows = (kernels.linear(arguments[0][:n], *layer) for n in (4, 16, 300))
        results.append([kernels.routed_experts(*arguments, limit=2.0), *rows])
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
    expected = reference.routed_experts(*arguments, limit=2.0)
    assert (results[0][0] - expected).norm() < 0.002 * expected.norm()


def test_the_operators_suit_the_compiler():
    x, choices, shares, *stacks = experts("int8", torch.bfloat16, 5, 64, 64)
    weights, scales = [t[0] for t in stacks[:3]], [t[0] for t in stacks[3:]]
    for operator, arguments in (
        (native.linear, (x[None], weights[0], scales[0], x[0])),
        (native.linears, (x, weights, scales, [None, x[0], None])),
        (native.gated_linear, (x, weights[0], scales[0], weights[1], scales[1], 2.0)),
        (native.routed_experts, (x, choices, shares, *stacks, 2.0)),
        (native.keeping_experts, (x, choices, shares, *[t.float() for t in stacks[:3]], 2.0)),
        (native.listed_experts, (x, choices, shares, weights, scales, 2.0)),
        (native.round_rows, (x[None],)),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


_X, _WEIGHT, _SCALE = torch.ones(1, 64), torch.zeros(3, 32, dtype=torch.int8), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((_X, _WEIGHT.float(), _SCALE), "weight is torch.float32"),
        ((_X, _WEIGHT), "has no scale"),
        ((_X, _WEIGHT, _SCALE.half()), "scale is torch.float16"),
        ((_X, _WEIGHT, _SCALE.T), r"scale has shape \(2, 3\), expected \(3, 2\)"),
        ((_X[:, :32], _WEIGHT, _SCALE), "weight has size 32 on axis 1, expected 16"),
        ((_X[:, :32], _WEIGHT, _SCALE[:, 0]), "weight has size 32 on axis 1, expected 64"),
        ((_X, _WEIGHT.repeat(1, 2), _SCALE[0]), "scale has size 2 on axis 0, expected 3"),
        ((_X, _WEIGHT.byte(), _SCALE[:, 0]), "expected int8"),
        ((_X.double(), _WEIGHT, _SCALE), "x is torch.float64"),
        ((_X, _X, None, torch.ones(2)), "bias has size 2"),
        ((_X, _X, None, torch.ones(1, 1)), "expected a float row"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.linear(*arguments)


def test_weights_that_differ_are_refused():
    with pytest.raises(TypeError, match="differ in format"):
        kernels.linears(_X, [_X, _WEIGHT], [None, _SCALE], [None, None])
    with pytest.raises(ValueError, match="one dtype"):
        kernels.gated_linear(_X, _X, None, _X.half(), None)
    weights = [_X, _X, _X.T, _X, _X, _X]
    with pytest.raises(ValueError, match="the experts differ"):
        kernels.listed_experts(_X, _X.long(), _X, weights, [None] * 6)
