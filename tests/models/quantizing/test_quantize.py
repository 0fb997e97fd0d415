"""`prefillkit.quantize` on a model in memory."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import prefillkit
from prefillkit import ops
from prefillkit.models.linear.int8 import Int8Linear
from tests.models import tiny
from tests.models.quantizing.small import (
    KINDS,
    assert_same_state,
    build,
    error,
    int8_names,
    logits,
    no_warnings,
)

pytestmark = no_warnings


def each_night(family):
    is_usual = family.values[0] in ("Qwen3_5Moe", "DeepseekV4")
    return pytest.param(
        *family.values, marks=[*family.marks, *[pytest.mark.nightly] * (not is_usual)]
    )


def quantized(kind="llama"):
    return prefillkit.quantize(build(kind))


def up_proj(model, layer=1):
    return model.model.layers[layer].mlp.up_proj


@pytest.mark.parametrize("kind", KINDS)
def test_results_change_slightly_and_a_second_call_changes_nothing(kind):
    model = build(kind)
    expected = logits(model)
    assert prefillkit.quantize(model) is model
    actual = logits(model)
    assert 0 < error(actual, expected) < 0.06
    assert torch.equal(logits(prefillkit.quantize(model)), actual)


@pytest.mark.parametrize("family", [each_night(family) for family in tiny.FAMILIES])
def test_patching_before_or_after_is_the_same_with_gradients_on_or_off(family):
    before = prefillkit.quantize(tiny.patched(family))
    after = prefillkit.patch(prefillkit.quantize(tiny.build(family)), strict=True)
    assert torch.equal(logits(before), logits(after))
    assert torch.equal(before(tiny.ids(2, 24)).logits, logits(after))
    assert tiny.fused_calls(lambda: logits(after))
    assert error(logits(prefillkit.unpatch(before)), logits(after)) < 0.06
    assert int8_names(before) == int8_names(after)


def test_patched_attention_is_in_int8_too_and_keeps_its_gradients():
    stock, model, tokens = build(), prefillkit.patch(quantized("Qwen3_5")), tiny.ids(1, 150)
    with mock.patch.object(ops, "causal_attention", wraps=ops.causal_attention) as attention:
        with torch.no_grad():
            expected = model(tokens).logits
        assert [call.kwargs["int8"] for call in attention.call_args_list] == [True]
    assert torch.equal(model(tokens).logits, expected)
    for each in (stock, model):
        each(tokens, labels=tokens).loss.backward()
    actual, expected = (m.model.layers[1].self_attn.q_norm.weight.grad for m in (model, stock))
    assert error(actual, expected) < 0.2


def test_attention_can_stay_in_floats_and_that_is_saved(tmp_path):
    stock, config = build(), prefillkit.Int8Config(int8_attention=False)
    stock.save_pretrained(tmp_path / "floats")
    load, changed = type(stock).from_pretrained, prefillkit.quantize(stock, int8_attention=False)
    changed.save_pretrained(tmp_path / "int8")
    loaded = load(tmp_path / "int8"), load(tmp_path / "floats", quantization_config=config)
    with mock.patch.object(ops, "causal_attention", wraps=ops.causal_attention) as attention:
        for model in (changed, *loaded):
            logits(prefillkit.patch(model))
    assert [call.kwargs.get("int8") for call in attention.call_args_list] == [None] * 3


def test_gates_routers_the_head_and_the_vision_tower_stay_floats_and_the_rest_is_freed():
    model = tiny.seeing("Qwen3_5Moe")
    layers = model.get_decoder().layers
    weights = {name: weakref.ref(weight) for name, weight in layers.named_parameters()}
    prefillkit.quantize(model)
    gc.collect()
    left = {n.split(".")[-2] for n, w in weights.items() if w() is not None and w().dim() > 1}
    assert left == {"in_proj_a", "in_proj_b", "conv1d", "gate", "shared_expert_gate"}
    assert all("language_model.layers" in name for name in int8_names(model))


def test_the_format_is_a_hadamard_rotation_of_padded_rows():
    linear = nn.Linear(70, 2, bias=False).requires_grad_(False)
    linear.weight.zero_()[0, [3, 65]] = torch.tensor([8.0, 2.0])
    Int8Linear.convert(linear)
    signs = [[(-1) ** (row & column).bit_count() for column in range(64)] for row in (3, 1)]
    assert linear.codes[0].tolist() == [127 * s for s in signs[0]] + [32 * s for s in signs[1]]
    assert linear.scales[0].item() == pytest.approx(1 / 127)
    assert not linear(torch.ones(1, 70))[0, 1]


def test_hooks_and_references_survive_and_shared_weights_stay_floats():
    model, seen = build("llama"), []
    first, second = (layer.mlp for layer in model.model.layers)
    second.gate_proj.weight = first.gate_proj.weight
    handle = first.up_proj.register_forward_hook(lambda module, *_: seen.append(type(module)))
    logits(prefillkit.quantize(model))
    handle.remove()
    logits(model)
    assert seen == [Int8Linear] and type(first.gate_proj) is nn.Linear
    assert second.gate_proj.weight is first.gate_proj.weight


def test_another_model_of_the_same_config_is_left_alone():
    model = build("llama")
    other = type(model)(model.config)
    prefillkit.quantize(model)
    assert not hasattr(other.config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "alter",
    [
        lambda linear: setattr(linear, "__class__", Doubling),
        lambda linear: setattr(linear, "forward", lambda x: 2 * nn.Linear.forward(linear, x)),
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_a_layer_that_may_compute_something_else_is_named_and_left(alter):
    model = build("llama")
    alter(up_proj(model))
    expected = logits(model)
    with pytest.warns(UserWarning, match=r"in floats, such as layers\.1\.mlp\.up_proj"):
        prefillkit.quantize(model)
    assert len(int8_names(model)) == 13 and error(logits(model), expected) < 0.06


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda linear: linear.weight.data[3, 4].fill_(torch.nan), "NaN"),
        (lambda linear: linear.weight.data[3].fill_(-1e38), "infinity"),
        (lambda linear: linear.to("meta"), "meta device"),
        (lambda linear: linear.double(), "float64"),
    ],
)
def test_a_bad_weight_is_named_and_nothing_is_changed(spoil, cause):
    model = build("llama")
    spoil(up_proj(model))
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.up_proj.*{cause}"):
        prefillkit.quantize(model)
    assert not int8_names(model) and not hasattr(model.config, "quantization_config")


def test_other_things_are_refused():
    for thing in (nn.Linear(2, 2), "a name"):
        with pytest.raises(TypeError, match="expected a transformers model"):
            prefillkit.quantize(thing)
    with pytest.raises(ValueError, match="offloaded"):
        prefillkit.quantize(pytest.importorskip("accelerate").cpu_offload(build("llama"), "cpu"))
    model = build("llama")
    model.quantization_method = transformers.utils.quantization_config.QuantizationMethod.AWQ
    with pytest.raises(ValueError, match="already quantized with awq"):
        prefillkit.quantize(model)
    with pytest.raises(RuntimeError, match="only on the CPU"):
        up_proj(quantized()).to("meta")(torch.ones(1, 48, device="meta"))


def test_casts_and_autocast_leave_codes_and_scales_alone():
    model = quantized("gpt_oss")
    expected, linear = logits(model), model.model.layers[0].self_attn.q_proj
    scales = linear.scales.clone()
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(torch.ones(48)).dtype == torch.bfloat16
        assert error(logits(model), expected) < 0.06
    assert error(logits(model.to(torch.bfloat16)), expected) < 0.06
    linear.type(torch.float16)
    assert torch.equal(linear.scales, scales) and linear.codes.dtype == torch.int8
    assert linear.weight.dtype == linear.bias.dtype == torch.float16


def test_copies_and_pickles_run_and_name_no_private_class():
    with torch.inference_mode():
        model = prefillkit.patch(prefillkit.quantize(build("Qwen3_5Moe")))
    pickled = pickle.dumps(model)
    assert b"prefillkit.models" not in pickled
    for other in (pickle.loads(pickled), copy.deepcopy(model)):
        assert_same_state(other, model)
        assert torch.equal(logits(other), logits(model))


@pytest.mark.nightly
@pytest.mark.parametrize("kind", ["llama", "mamba", "Qwen3_5"])
def test_it_compiles_whole_with_gradients_on_or_off(kind):
    model = prefillkit.patch(quantized(kind)) if kind == "Qwen3_5" else quantized(kind)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert error(logits(compiled), logits(model)) < 0.02
    found = []
    for each in (compiled, model):
        loss = each(tiny.ids(2, 24), use_cache=False).logits.square().sum()
        found += torch.autograd.grad(loss, model.get_input_embeddings().weight)
    assert error(*(gradient.flatten() for gradient in found)) < 0.1


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", tiny.DEEPSEEK])
def test_gradients_are_those_of_the_floats_but_for_the_rounding(kind):
    stock, model, tokens = build(kind), quantized(kind), tiny.ids(2, 12)
    for each in (stock, model):
        each(tokens, labels=tokens).loss.backward()
    pairs = [(w.grad, stock.get_parameter(name).grad) for name, w in model.named_parameters()]
    assert all((actual is None) == (expected is None) for actual, expected in pairs)
    errors = [(a - e).norm() / e.norm() for a, e in pairs if e is not None and e.norm() > 1e-6]
    assert torch.stack(errors).quantile(0.9) < 0.2


def test_a_layers_gradients_are_those_of_its_rounded_weight_and_other_derivatives_are_refused():
    linear, x = Int8Linear.convert(nn.Linear(70, 5)), torch.randn(2, 3, 70, requires_grad=True)
    grad = torch.randn(2, 3, 5)
    linear(x).mul_(1).backward(grad)
    torch.testing.assert_close(x.grad, grad @ linear.weight)
    torch.testing.assert_close(linear.bias.grad, grad.sum((0, 1)))
    (first,) = torch.autograd.grad(linear(x), x, grad.requires_grad_(), create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first, grad, x)[0], x @ linear.weight.T)
    with pytest.raises(RuntimeError, match="forward mode"):
        torch.func.jvp(linear, (x,), (x,))


@pytest.mark.parametrize(
    "write",
    [
        lambda linear: linear.weight.data.add_(1),
        lambda linear: linear.weight.__setitem__(0, 1),
        lambda linear: linear.weight.data[:2].zero_(),
        lambda linear: linear.weight.T.chunk(2)[1].__setitem__(0, 1),
        lambda linear: nn.init.zeros_(linear.weight),
        lambda linear: setattr(linear.weight, "data", torch.ones(5, 70)),
        lambda linear: setattr(linear, "weight", torch.ones(5, 70)),
    ],
)
def test_a_write_to_the_weight_is_refused(write):
    with pytest.raises(RuntimeError, match="cannot be changed"), torch.inference_mode():
        write(Int8Linear.convert(nn.Linear(70, 5)))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("adapter_first", [True, False])
def test_lora_trains_on_top_and_cannot_be_merged(kind, adapter_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        options = {"init_lora_weights": False, "fan_in_fan_out": "Conv1D" in repr(model)}
        config = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", **options)
        return peft.get_peft_model(model, config).eval()

    stock, tokens = adapted(build(kind)), tiny.ids(2, 12)
    model = prefillkit.quantize(adapted(build(kind))) if adapter_first else adapted(quantized(kind))
    assert all(name.endswith("base_layer") for name in int8_names(model))
    assert 0 < error(logits(model), logits(stock)) < 0.06
    model(tokens, labels=tokens).loss.backward()
    assert all(w.grad.any() for name, w in model.named_parameters() if "lora" in name)
    with pytest.raises(RuntimeError, match="merge the adapter"):
        model.merge_adapter()
    assert torch.equal(logits(model.unload()), logits(quantized(kind)))
