"""Saving and loading through transformers' quantizer interface."""

import json
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import prefillkit
from prefillkit.models.quantizing.matrices import Matrix
from tests.models import tiny
from tests.models.quantizing.small import (
    KINDS,
    assert_same_state,
    build,
    int8_names,
    logits,
    no_warnings,
)

pytestmark = no_warnings
UP = "model.layers.1.mlp.up_proj"


def load(folder, cls=AutoModelForCausalLM, **options):
    model, report = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def edit_tensors(folder, change):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def saved(tmp_path):
    prefillkit.quantize(build("llama")).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", KINDS)
def test_every_route_gives_the_same_model(kind, tmp_path):
    build(kind).save_pretrained(tmp_path / "floats")
    expected = prefillkit.quantize(load(tmp_path / "floats"))
    while_reading = load(tmp_path / "floats", quantization_config=prefillkit.Int8Config())
    while_reading.save_pretrained(tmp_path / "int8", max_shard_size="100KB")
    load(tmp_path / "int8").save_pretrained(tmp_path / "again")
    for model in (while_reading, load(tmp_path / "again")):
        assert_same_state(model, expected)
        assert torch.equal(logits(model), logits(expected))


def test_float_weights_are_read_one_at_a_time(tmp_path, monkeypatch):
    build("mixtral").save_pretrained(tmp_path)
    convert, read, held = Matrix.convert, [], []

    def counting(matrix, weight):
        read.append(weakref.ref(weight))
        held.append(sum(each() is not None for each in read))
        convert(matrix, weight)

    monkeypatch.setattr(Matrix, "convert", counting)
    load(tmp_path, quantization_config=prefillkit.Int8Config())
    assert held == [1] * 12


def test_another_model_that_maps_the_same_file_keeps_its_changes(tmp_path):
    build("llama").save_pretrained(tmp_path)
    weight = load(tmp_path).get_submodule(UP).weight.data.fill_(7)
    load(tmp_path, quantization_config=prefillkit.Int8Config())
    assert weight.eq(7).all()


def test_a_multimodal_model_loads_whole_as_text_alone_and_in_another_dtype(tmp_path):
    model = prefillkit.quantize(prefillkit.patch(tiny.seeing("Qwen3_5Moe")))
    model.save_pretrained(tmp_path)
    assert_same_state(load(tmp_path, type(model)), model)
    assert_same_state(load(tmp_path).model, model.get_decoder())
    assert_same_state(load(tmp_path, type(model), dtype=torch.bfloat16), model.to(torch.bfloat16))


def test_the_config_says_which_layers_stayed_floats(tmp_path):
    model = build("llama")
    linear = model.get_submodule(UP)
    linear.forward = lambda x: type(linear).forward(linear, x)
    with pytest.warns(UserWarning, match="in floats"):
        prefillkit.quantize(model).save_pretrained(tmp_path)
    assert int8_names(load(tmp_path)) == int8_names(model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2, "blocks": 128}, "version 2 .* upgrade prefillkit"),
        ({"format_version": "1"}, "expected a positive integer"),
        ({"blocks": 128}, "no setting blocks"),
        ({"modules": None}, "name no layer"),
        ({"modules": "layers.*.mlp.up_proj"}, "expected a list"),
        ({"modules": ["layers.*.mlp.up_proj"]}, "lacks the float weight|mismatched"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(saved, change, cause):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"] |= change
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises((ValueError, RuntimeError), match=cause):
        AutoModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize(
    "change",
    [lambda t: t.pop(f"{UP}.scales"), lambda t: t.update({f"{UP}.scales": torch.ones(3)})],
)
def test_a_missing_or_misshapen_tensor_is_refused(saved, change):
    edit_tensors(saved, change)
    with pytest.raises((ValueError, RuntimeError), match=r"layers\.1\.mlp\.up_proj|mismatched"):
        AutoModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize("weight", [torch.full((80, 48), torch.inf), torch.ones(80, 47)])
def test_a_bad_float_weight_is_refused_while_reading(tmp_path, weight):
    build("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{UP}.weight": weight}))
    cause = "conversion" if weight.isfinite().all() else r"layers\.1\.mlp\.up_proj.*infinity"
    with pytest.raises((ValueError, RuntimeError), match=cause):
        load(tmp_path, quantization_config=prefillkit.Int8Config())


def test_a_saved_file_loads_strictly_and_a_float_weight_does_not(saved):
    model, tensors = load(saved), load_file(saved / "model.safetensors")
    tensors["lm_head.weight"] = model.lm_head.weight  # It is tied, and so not saved.
    model.load_state_dict(tensors)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(tensors | {f"{UP}.weight": torch.zeros(2, 2)})


def test_offloading_is_refused(saved):
    pytest.importorskip("accelerate")
    with pytest.raises(ValueError, match="only on the CPU"):
        load(saved, device_map={"": "disk"})


def test_importing_prefillkit_is_enough_and_loads_no_transformers(saved):
    program = """if True:
        import sys, prefillkit
        assert not {"transformers", "torch._dynamo"} & sys.modules.keys()
        from transformers import AutoModelForCausalLM
        print(AutoModelForCausalLM.from_pretrained(sys.argv[1]))
    """
    result = subprocess.run([sys.executable, "-c", program, saved], capture_output=True, text=True)
    assert "Int8Linear" in result.stdout, result.stderr


def test_without_prefillkit_loading_fails(saved, monkeypatch):
    from transformers.quantizers import auto

    for table in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        monkeypatch.delitem(table, "prefillkit_int8")
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(saved)
