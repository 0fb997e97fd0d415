"""`patch` and `unpatch`, as a user first meets them."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import prefillkit
from tests.models.qwen3_5.tiny import FAMILIES, SIZES, VOCABULARY, build, ids, kernel_calls, pair
from tests.models.qwen3_5.tiny import no_grad as no_grad


def test_only_this_model_changes_and_unpatch_undoes_it(tmp_path):
    stock, patched = pair()
    prefillkit.patch(patched)
    assert [kernel_calls(lambda m=m: m(ids(1, 9))) for m in (stock, patched)] == [0, 4]
    torch.testing.assert_close(patched.state_dict(), stock.state_dict(), rtol=0, atol=0)
    patched.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path)
    for model in (loaded, prefillkit.unpatch(patched), prefillkit.unpatch(stock)):
        assert torch.equal(model(ids(1, 9)).logits, build()(ids(1, 9)).logits)


def test_the_multimodal_class_that_checkpoints_ship_as():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=SIZES | {"intermediate_size": 64}, vision_config=vision
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    expected = model.generate(ids(2, 30), max_new_tokens=5)
    assert torch.equal(prefillkit.patch(model).generate(ids(2, 30), max_new_tokens=5), expected)
    assert kernel_calls(lambda: model(ids(1, 9))) == 4


def test_what_is_unsupported_is_named(monkeypatch):
    with pytest.raises(ValueError, match="Linear has no layer to patch"):
        prefillkit.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="hidden_act is 'gelu'"):
        prefillkit.patch(build(hidden_act="gelu"))
    model = build()
    monkeypatch.setattr("transformers.__version__", "5.2.0")
    with pytest.raises(RuntimeError, match=r"is 5\.2\.0, expected .* pip install"):
        prefillkit.patch(model)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        _ = prefillkit.distributed.MtpDraft


def test_the_example_takes_a_checkpoint_folder(tmp_path, monkeypatch, capsys):
    build().save_pretrained(tmp_path)
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["qwen_generate.py", str(tmp_path), "--prompt", "w5"])
    runpy.run_path(
        str(Path(__file__).parent.parent / "examples/qwen_generate.py"), run_name="__main__"
    )
    stock, patched = (line.partition(" s  ")[2] for line in capsys.readouterr().out.splitlines())
    assert stock == patched and "w" in stock


@pytest.mark.parametrize("family", FAMILIES)
def test_unpatch_leaves_no_trace(family):
    model = build(family)
    before = [set(vars(module)) for module in model.modules()]
    prefillkit.unpatch(prefillkit.patch(prefillkit.patch(model)))
    assert [set(vars(module)) for module in model.modules()] == before
    assert not model.model._forward_pre_hooks


def test_a_refused_model_is_unchanged():
    model = build()
    model.model.layers[2].linear_attn.activation = "gelu"
    with pytest.raises(ValueError, match="hidden_act"):
        prefillkit.patch(model)
    assert not any("forward" in vars(module) for module in model.modules())
