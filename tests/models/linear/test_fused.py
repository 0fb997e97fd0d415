"""Joined layers, gates and experts: one kernel call, with the bits of the separate ones."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import prefillkit
from prefillkit.models.linear import dense
from prefillkit.models.linear.experts import WholeExperts
from prefillkit.models.linear.int8 import Int8Linear
from prefillkit.models.linear.joined import project
from prefillkit.models.linear.packed import BLOCKS, FP4, Format
from prefillkit.ops.runtime.library import amx
from tests.models.tiny import build, needs_deepseek

BF16 = torch.bfloat16
FAMILIES = ["Qwen3_5Moe", pytest.param("DeepseekV4", marks=needs_deepseek)]


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (BF16, torch.float32))
    torch.manual_seed(0)


def traced(function, *arguments):
    """Its result without gradients, and the kernels that it called."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        result = function(*arguments)
    names = [event.name.partition("prefillkit::_") for event in profile.events()]
    return result, [name for _, is_ours, name in names if is_ours]


def test_layers_are_joined_by_format_unless_something_watches_them():
    layers = nn.ModuleList(nn.Linear(40, n, bias=n > 9, dtype=BF16) for n in (8, 33, 9, 20, 7))
    dense.reroute_linears(layers)
    for layer in layers[2:4]:
        Int8Linear.convert(layer)
    layers[4].register_forward_hook(lambda module, inputs, output: output + 1)
    x = torch.randn(2, 35, 40).to(BF16)
    joined, calls = traced(project, x, *layers)
    assert calls == ["linears", "linears", "linear"]
    separate = project(x.requires_grad_(), *layers)
    assert all(each.requires_grad for each in separate) and all(map(torch.equal, joined, separate))


@pytest.mark.parametrize("place", [0, 1])
def test_a_hook_that_changes_the_input_reaches_the_layers_after_it(place):
    layers = nn.ModuleList(nn.Linear(40, 8) for _ in range(4))
    dense.reroute_linears(layers)
    layers[place].register_forward_pre_hook(lambda module, inputs: inputs[0].neg_())
    x = torch.randn(70, 40)
    joined, calls = traced(project, x.clone(), *layers)
    separate, _ = traced(lambda: [layer(x) for layer in layers])
    assert "linears" in calls and all(map(torch.equal, joined, separate))


@pytest.mark.parametrize("is_quantised", [False, True])
def test_the_mlp_takes_two_calls(is_quantised):
    model = prefillkit.patch(build("Qwen3_5").to(BF16))
    mlp = (prefillkit.quantize(model) if is_quantised else model).model.layers[0].mlp
    x = torch.randn(1, 20, model.config.hidden_size).to(BF16).requires_grad_()
    fused, calls = traced(mlp, x)
    assert calls == ["gated_linear", "linear"] and torch.equal(fused, mlp(x))
    mlp.up_proj.register_forward_hook(lambda module, inputs, output: output * 0)
    assert not traced(mlp, x)[0].any()


def routes(experts, tokens, dtype):
    shares, choices = torch.rand(tokens, experts.num_experts).topk(2)
    hidden = torch.randn(tokens, experts.config.hidden_size) * 8
    return hidden.to(dtype).requires_grad_(), choices, shares.to(dtype).requires_grad_()


def experts_of(model):
    experts = model.model.layers[-1].mlp.experts
    if hasattr(experts, "limit"):
        experts.limit = 0.7
    return experts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", [1, 13, 50])
def test_stacked_experts_have_stocks_values_and_gradients(family, tokens):
    stock = experts_of(build(family))
    patched, results = experts_of(prefillkit.patch(build(family))), []
    inputs = routes(stock, tokens, torch.float32)
    for experts in (patched, stock):
        output = experts(*inputs)
        wanted = inputs[0], inputs[2], *experts.parameters()
        results.append((output, *torch.autograd.grad(output.square().sum(), wanted)))
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    fused, calls = traced(patched, *inputs)
    assert calls == ["routed_experts"] and torch.equal(fused, results[0][0])


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("slow_dtypes", [(), (BF16, torch.float32)])
def test_every_kind_of_backward_pass_leaves_out_choices_of_no_expert(
    dtype, slow_dtypes, monkeypatch
):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", slow_dtypes)
    experts = experts_of(prefillkit.patch(build("Qwen3_5Moe").to(dtype)))
    hidden, choices, shares = routes(experts, 4, dtype)
    choices[choices == 1] = experts.num_experts
    output, grad = experts(hidden, choices, shares), torch.randn_like(hidden)
    slopes = partial(torch.autograd.grad, output, [hidden, shares, *experts.parameters()])
    with torch.autocast("cpu", torch.float16):
        written, recorded = slopes(grad, retain_graph=True), slopes(grad, create_graph=True)
    batched = [each[0] for each in slopes(grad[None], is_grads_batched=True)]
    assert not written[2][1].any() and not written[1][choices == experts.num_experts].any()
    for ours, *others in zip(written, recorded, batched, strict=True):
        allowed = 4 * torch.finfo(dtype).eps * ours.norm()
        assert all((ours - other).norm() < allowed for other in others)


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_experts_take_one_call(family):
    experts = experts_of(prefillkit.quantize(build(family).to(BF16)))
    inputs = routes(experts, 30, BF16)
    fused, calls = traced(experts, *inputs)
    assert calls == ["routed_experts"] and torch.equal(fused, experts(*inputs))


@pytest.mark.parametrize("change", ["act_fn", "_apply_gate"])
def test_another_gate_is_left_to_transformers(change):
    stock = build("Qwen3_5Moe")
    other = nn.Tanh() if change == "act_fn" else lambda both: both.chunk(2, -1)[0]
    setattr(experts_of(stock), change, other)
    patched = experts_of(prefillkit.patch(copy.deepcopy(stock)))
    inputs = routes(patched, 30, torch.float32)
    torch.testing.assert_close(traced(patched, *inputs)[0], experts_of(stock)(*inputs))


@needs_deepseek
def test_packed_experts_take_one_call_and_leave_out_those_that_they_lack():
    stacked = experts_of(build("DeepseekV4"))
    experts = WholeExperts(stacked, [1, 3], lambda _: Format(FP4, torch.uint8, BLOCKS[FP4]))
    for name, tensor in experts.to_empty(device="cpu").named_buffers():
        tensor.random_(*((256,) if name.endswith("codes") else (118, 122)))
    inputs = routes(stacked, 30, BF16)
    fused, calls = traced(experts, *inputs)
    assert calls == ["listed_experts"] and fused.any()
    experts.get_submodule("3.w2").register_forward_hook(lambda *_: None)
    separate, calls = traced(experts, *inputs)
    assert calls.count("linear") == 6 and torch.equal(fused, separate)


def test_bf16_is_left_to_amx(monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", ())
    monkeypatch.setattr(dense, "_HAS_BF16_DOTS", True)
    block = prefillkit.patch(build("Qwen3_5Moe").to(BF16)).model.layers[0].mlp
    x = torch.randn(1, 20, block.experts.config.hidden_size).to(BF16)
    for has_tiles, expected in (
        (False, ["gated_linear", "linear", "routed_experts"]),
        (True, ["gated_norm"]),
    ):
        monkeypatch.setattr(amx, "_TORCH_USES_TILES", has_tiles)
        assert traced(block, x)[1] == expected
