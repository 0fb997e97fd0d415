"""The Linear layers that `patch` installs, which take the fastest matmul."""

import copy
import os

import pytest
import torch
from torch import nn

from prefillkit.models.linear import chip, dense

HALVES = (torch.bfloat16, torch.float16)


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", HALVES)
    monkeypatch.setattr(dense, "_HAS_BF16_DOTS", False)
    monkeypatch.setattr(dense, "_MOST_ROWS", 384)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def widened_calls(monkeypatch):
    calls, product = [], dense._product
    monkeypatch.setattr(dense, "_product", lambda *a: (calls.append(a), product(*a))[1])
    return calls


def pair(outputs=8, dtype=torch.bfloat16, bias=True):
    stock = nn.Linear(24, outputs, bias, dtype=dtype)
    dense.reroute_linears(widened := copy.deepcopy(stock))
    return stock, widened


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("lead", "outputs"), [((16,), 2), ((3, 700), 513), ((2, 3, 5), 4200), ((400,), 4200)]
)
def test_each_output_is_rounded_once(dtype, bias, lead, outputs, widened_calls):
    stock, widened = pair(outputs, dtype, bias)
    x = torch.randn(24, *lead).to(dtype).movedim(0, -1)
    output = widened(x)
    assert widened_calls and output.dtype == dtype and output.is_contiguous()
    half_an_ulp = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(
        output.double(), stock.double()(x.double()), rtol=half_an_ulp, atol=1e-6
    )


LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "every other": lambda t: torch.stack([t, t], -1)[..., 1],
    "part of each row": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "part of each column": lambda t: torch.cat([t.mT, t.mT], -1)[..., : t.shape[-2]].mT,
    "expanded": lambda t: t[..., :1, :].expand_as(t),
}


@pytest.fixture
def onednn_calls(monkeypatch):
    """The operands of each call, on any chip and for a weight of any size."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch lacks oneDNN")
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (*HALVES, torch.float32))
    monkeypatch.setattr(dense, "_PREFERS_ONEDNN", True)
    monkeypatch.setattr(dense, "_MIN_ONEDNN_WEIGHTS", 0)
    monkeypatch.setattr(dense, "_MOST_ROWS", 0)
    calls, multiply = [], dense._onednn
    monkeypatch.setattr(dense, "_onednn", lambda *a: (calls.append(a), multiply(*a))[1])
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [384 + 64, 401])
def test_onednn_gets_only_dense_weights(dtype, layout, tokens, onednn_calls):
    """It would multiply any other in its reference loop."""
    shapes = (1, tokens, 24), (20, 24), (1, 20), (1, tokens, 20)
    # Every sum of these is exact.
    x, weight, bias, grad = (LAYOUTS[layout](torch.randint(-1, 2, s).to(dtype)) for s in shapes)
    layer, results = nn.Linear(24, 20), []
    dense.reroute_linears(layer)
    for cast in (lambda t: t, torch.Tensor.double):
        layer.weight, layer.bias = nn.Parameter(cast(weight)), nn.Parameter(cast(bias[0]))
        inputs = [cast(x).detach().requires_grad_(), layer.weight, layer.bias]
        with torch.enable_grad():
            output = layer(inputs[0]).mul_(2)
        results.append([t.double() for t in (output, *torch.autograd.grad(output, inputs, grad))])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    is_left_to_torch = dtype == torch.float32 and layout not in ("dense", "transposed")
    assert len(onednn_calls) == (1 if is_left_to_torch else 3)
    assert all(w.is_contiguous() or w.T.is_contiguous() for _, w, _ in onednn_calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_onednn_sees_few_shapes_and_little_padding(dtype, onednn_calls):
    layer = nn.Linear(24, 20, dtype=dtype)
    dense.reroute_linears(layer)
    for tokens in range(513, 1025, 7):
        with torch.enable_grad():
            layer(torch.ones(tokens, 24, dtype=dtype, requires_grad=True)).sum().backward()
        assert all(tokens <= max(x.shape) < 1.25 * tokens for x, _, _ in onednn_calls[-3:])
    assert len({(x.shape, weight.shape) for x, weight, _ in onednn_calls}) == 3 * 4


def test_onednn_can_be_switched_off(onednn_calls, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    pair(dtype=torch.float32)[1](torch.randn(100, 24))
    assert not onednn_calls


def test_padded_results_suit_the_compiler(onednn_calls):
    x, weight, grad = torch.randn(70, 24), torch.randn(20, 24), torch.randn(70, 20)
    torch.library.opcheck(dense._fast_linear, (x, weight, None))
    torch.library.opcheck(dense._fp32_weight_gradient, (grad, x))
    assert onednn_calls


class Marked(nn.Parameter):
    pass


def test_other_calls_are_left_to_torch(widened_calls, monkeypatch):
    (stock, widened), x = pair(), torch.randn(32, 24).bfloat16()
    assert torch.equal(widened(x[:3]), stock(x[:3]))
    pair(outputs=1)[1](x)
    with torch.autocast("cpu", torch.float16):
        assert widened(x).dtype == torch.float16
    for wrong, message in ((x.half(), "same dtype"), (x[:, :20], "cannot be multiplied")):
        with pytest.raises(RuntimeError, match=message):
            widened(wrong)
    pair(dtype=torch.float32)[1](x.float())
    widened.weight = Marked(widened.weight)
    widened(x)
    monkeypatch.setattr(dense, "_SLOW_DTYPES", ())
    pair()[1](x)
    assert not widened_calls


@pytest.mark.parametrize("trained", ["x", "weight", "x weight bias"])
@pytest.mark.parametrize("lead", [(2, 9), (400,)])
def test_gradients_are_rounded_once_too(trained, lead, widened_calls):
    layer, results = nn.Linear(24, 20, dtype=torch.bfloat16), []
    exact, x, grad = copy.deepcopy(layer).double(), torch.randn(*lead, 24), torch.randn(*lead, 20)
    dense.reroute_linears(layer)
    for module in (layer, exact):
        given = {"x": x.bfloat16().to(module.weight.dtype), **dict(module.named_parameters())}
        for name, tensor in given.items():
            tensor.requires_grad_(name in trained)
        with torch.enable_grad():
            output = module(given["x"]).mul_(2)
        output.backward(grad.bfloat16().to(output.dtype))
        results.append([given[name].grad.double() for name in trained.split()])
    torch.testing.assert_close(*results, rtol=torch.finfo(torch.bfloat16).eps / 2, atol=1e-5)
    assert len(widened_calls) == 1 + ("x" in trained) + ("weight" in trained)


def test_second_derivatives_and_compiled_gradients():
    stock, x = nn.Linear(24, 20, dtype=torch.float16), torch.randn(32, 24).half().requires_grad_()
    dense.reroute_linears(widened := copy.deepcopy(stock))

    @torch.enable_grad()
    def slope_of_the_slope(layer):
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.mean(), layer.weight)

    torch.testing.assert_close(*map(slope_of_the_slope, (widened, stock)), rtol=1e-2, atol=1e-3)
    compiled = torch.compile(widened, fullgraph=True, backend="aot_eager")
    with torch.enable_grad():
        slopes = [torch.autograd.grad(f(x).sum(), [x, widened.weight]) for f in (compiled, widened)]
    torch.testing.assert_close(*slopes, rtol=0, atol=0)


def test_hooks_run_and_new_weights_are_read(widened_calls):
    _, widened = pair(bias=False)
    widened.register_forward_hook(lambda module, inputs, output: output + 1)
    widened.weight = nn.Parameter(torch.zeros(5, 24, dtype=torch.bfloat16))
    assert torch.equal(widened(torch.randn(16, 24).bfloat16()), torch.ones(16, 5))
    assert widened_calls


def test_it_compiles_to_one_operator():
    (_, widened), graphs = pair(1100), []
    torch.compiler.reset()
    compiled = torch.compile(
        widened, fullgraph=True, dynamic=True, backend=lambda g, _: (graphs.append(g), g)[1]
    )
    for rows in (20, 3000):
        x = torch.randn(rows, 24).bfloat16()
        assert torch.equal(compiled(x), widened(x))
    (graph,) = graphs
    assert "prefillkit._fast_linear" in graph.code
    torch.library.opcheck(dense._fast_linear, (x, widened.weight.data, widened.bias.data))


@pytest.mark.parametrize(
    ("has_bf16", "environment", "slow"),
    [
        (False, {}, True),
        (True, {}, False),
        (True, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}, True),
        (True, {"DNNL_MAX_CPU_ISA": "avx512_core_vnni"}, True),
        (True, {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, False),
    ],
)
def test_emulated_bf16_counts_as_slow(has_bf16, environment, slow, monkeypatch):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(chip, "has_avx512", lambda: True)
    monkeypatch.setattr(chip, "has_avx512_bf16", lambda: has_bf16)
    assert (torch.bfloat16 in chip.dtypes_without_a_kernel()) == slow


def test_torch_still_has_the_private_queries():
    # Without them every CPU would count as slow, even one with BF16 instructions.
    assert torch.ops.mkldnn._is_mkldnn_bf16_supported() in (False, True)
    assert torch.ops.mkldnn._is_mkldnn_fp16_supported() in (False, True)
