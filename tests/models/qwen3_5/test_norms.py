"""The RMSNorms and MLPs that `patch` fuses, beside transformers' own."""

import copy

import pytest
import torch

import prefillkit
from prefillkit.models.qwen3_5 import norms as fused_norms
from tests.models.qwen3_5.tiny import CLOSE, FAMILIES, build, ids


@pytest.fixture(autouse=True)
def fused_calls(monkeypatch):
    calls, operator = [], fused_norms.gated_norm
    monkeypatch.setattr(fused_norms, "gated_norm", lambda *a: (calls.append(a), operator(*a))[1])
    # On some chips the matmul would take the gates.
    monkeypatch.setattr("prefillkit.models.qwen3_5.mlp.project_gated", lambda *_: None)
    with torch.no_grad():
        yield calls


def layers():
    stock = build()
    return stock.model.layers[0], prefillkit.patch(copy.deepcopy(stock)).model.layers[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_norm_and_mlp_is_fused(family, fused_calls):
    model = build(family, rms_norm_eps=0.01)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter += 0.3 * torch.randn_like(parameter)
    expected = model(ids(2, 9)).logits
    torch.testing.assert_close(prefillkit.patch(model)(ids(2, 9)).logits, expected, **CLOSE)
    # Those of attention's heads join its rope.
    modules = [module for name, module in model.named_modules() if ".self_attn." not in name]
    kinds = [(type(each).__name__, each) for each in modules if not vars(each).get("group_size")]
    weights = {id(module.weight) for name, module in kinds if "RMSNorm" in name}
    assert weights <= {id(call[1]) for call in fused_calls}
    gates = sum(call[1] is None and not call[5] for call in fused_calls)
    assert gates == sum("MLP" in name for name, _ in kinds)


def test_other_calls_take_the_stock_code(fused_calls):
    (stock, patched), x = layers(), torch.randn(2, 64)
    for name in ("input_layernorm", "mlp"):
        theirs, ours = getattr(stock, name), getattr(patched, name)
        assert torch.equal(*(torch.func.vjp(layer, x)[1](x)[0] for layer in (ours, theirs)))
        assert torch.equal(torch.compile(ours, fullgraph=True, backend="eager")(x), theirs(x))
        assert ours(x[:0]).shape == (0, 64)
        assert torch.equal(ours.double()(x.double()), theirs.double()(x.double()))
    with pytest.raises(RuntimeError, match="must match"):
        patched.post_attention_layernorm(x[:, :63])
    hidden = torch.randn(3, len(stock.linear_attn.norm.weight))
    for gate in (hidden[:1], hidden.half()):
        assert torch.equal(*(layer.linear_attn.norm(hidden, gate) for layer in (stock, patched)))
    assert not fused_calls


@pytest.mark.parametrize("hooked", ["gate_proj", "act_fn"])
def test_hooks_inside_the_mlp_run(hooked):
    mlp = layers()[1].mlp
    getattr(mlp, hooked).register_forward_hook(lambda module, inputs, output: output * 0)
    assert not mlp(torch.randn(2, 64)).any()


def test_another_librarys_activation_runs():
    mlp = layers()[1].mlp
    mlp.act_fn.forward = torch.zeros_like
    assert not mlp(torch.randn(2, 64)).any()


def test_a_global_hook_sees_the_activation():
    mlp, seen = layers()[1].mlp, []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        mlp(torch.randn(2, 64))
    assert mlp.act_fn in seen


@pytest.mark.parametrize(("activation", "tolerance"), [("sigmoid", 1e-5), ("gelu", 0)])
def test_another_gate_activation_is_kept(activation, tolerance):
    """The kernel has the first, and the second runs the stock code."""
    norms = [layer.linear_attn.norm for layer in layers()]
    x, gate = torch.randn(2, 3, len(norms[0].weight))
    for norm in norms:
        norm.activation = activation
    torch.testing.assert_close(*(norm(x, gate) for norm in norms), rtol=tolerance, atol=0)


def test_another_librarys_forward_is_kept():
    model = build()
    model.model.norm.forward = torch.zeros_like
    assert not prefillkit.patch(model)(ids(1, 5)).logits.any()
    assert not prefillkit.unpatch(model)(ids(1, 5)).logits.any()


def test_under_autocast():
    (stock, patched), x = layers(), torch.randn(20, 64)
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = (layer.mlp(layer.input_layernorm(x)) for layer in (stock, patched))
    assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.02 * theirs.norm()
