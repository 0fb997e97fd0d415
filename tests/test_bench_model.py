import json
import resource
import sys

import pytest
import torch

from prefillkit import cli

transformers = pytest.importorskip("transformers")

from prefillkit.bench.model import memory, race, source, weights  # noqa: E402
from prefillkit.models import deepseek_v4  # noqa: E402
from prefillkit.models.versions import series  # noqa: E402

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 700}
LLAMA = SIZES | {"model_type": "llama"}
QWEN = SIZES | {"model_type": "qwen3_5_text", "head_dim": 32}
QWEN |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LAYER_TYPES = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}


def write(folder, settings, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(settings), encoding)
    return folder


def save(folder, settings):
    model = source.Source(str(write(folder, settings))).load()
    model.save_pretrained(folder)
    return model


@pytest.fixture
def bench(tmp_path, capsys):
    def run(model, *options):
        report = tmp_path / "report.out"
        arguments = ["--model", model, "--tokens", 40, "--rounds", 1, "--json", report, *options]
        assert cli.main(["bench", *map(str, arguments)]) == 0, capsys.readouterr().err
        return json.loads(report.read_text()), capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*options):
        assert cli.main(["bench", *map(str, options)]) == 2
        return capsys.readouterr().err.rpartition("prefillkit: error:")[2]

    return run


def by_engine(report):
    return {result["engine"]: result for result in report["results"]}


def test_a_config_alone_gets_random_weights_and_three_results(tmp_path, bench):
    report, printed = bench(write(tmp_path, QWEN), "--plot", tmp_path / "plot.png")
    assert "RANDOM" in printed and report["random_weights"] and (tmp_path / "plot.png").exists()
    assert (report["format"], report["version"]) == ("prefillkit-model-bench", 1)
    stock, patched, int8 = by_engine(report).values()
    assert (stock["speedup"], stock["agreement"]) == (1, None)
    assert patched["speedup"] == pytest.approx(stock["seconds"] / patched["seconds"])
    assert 0 < patched["agreement"]["logit_error"] < 1e-4 < int8["agreement"]["logit_error"] < 0.05


def test_the_baseline_stays_stock(tmp_path):
    stock = source.Source(str(write(tmp_path, QWEN))).load()
    ids = torch.arange(40)[None]
    before = race.prefill(stock, ids)
    models, _ = race.contenders(stock)
    assert list(models) == ["stock", "patched", "int8"]
    assert torch.equal(race.prefill(stock, ids), before)


def test_agreement_has_the_values_worked_out_by_hand():
    reference, other = torch.tensor([[[0.75, 0.25]] * 2, [[0.75, 0.25], [0.25, 0.75]]]).log()
    found = race.agreement(other + 5, reference)
    assert found.logit_error == pytest.approx(2**0.5, rel=1e-5)
    assert (found.kl, found.same_top_token) == pytest.approx((0.274653, 0.5), rel=1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_multimodal_config_file_is_cut_and_keeps_its_dtype(encoding, tmp_path, bench):
    text = QWEN | {"num_hidden_layers": 8, "layer_types": LAYER_TYPES["layer_types"] * 2}
    write(
        tmp_path,
        {"model_type": "qwen3_5", "torch_dtype": "bfloat16", "text_config": text},
        encoding,
    )
    report, _ = bench(tmp_path / "config.json", "--layers", 4)
    assert (report["layers"], report["dtype"], len(report["results"])) == (4, "bfloat16", 3)


def test_a_multimodal_checkpoint_keeps_its_tied_head(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=QWEN, vision_config=vision, tie_word_embeddings=True
    )
    saved = transformers.Qwen3_5ForConditionalGeneration(config)
    saved.save_pretrained(tmp_path)
    assert torch.equal(source.Source(str(tmp_path)).load().lm_head.weight, saved.lm_head.weight)


def test_a_family_that_patch_refuses_runs_in_int8_on_its_own_weights(tmp_path, bench):
    saved = save(tmp_path, LLAMA)
    with torch.no_grad():
        saved.lm_head.weight.mul_(3)
    saved.save_pretrained(tmp_path)
    assert torch.equal(source.Source(str(tmp_path)).load().lm_head.weight, saved.lm_head.weight)
    report, printed = bench(tmp_path)
    assert list(by_engine(report)) == ["stock", "int8"] and not report["random_weights"]
    assert "Not patched: LlamaForCausalLM" in printed and "random tokens" in printed


def test_a_quantized_checkpoint_gets_random_floats(tmp_path, bench):
    save(tmp_path, LLAMA)
    _, printed = bench(write(tmp_path, LLAMA | {"quantization_config": {"quant_method": "awq"}}))
    assert "RANDOM, because the checkpoint is quantised" in printed


def test_missing_weights_are_not_made_up(tmp_path, refusal):
    save(tmp_path, LLAMA)
    assert "lacks 9 weights" in refusal(
        "--model", write(tmp_path, LLAMA | {"num_hidden_layers": 5})
    )


@pytest.mark.skipif(
    series(transformers.__version__) < series(deepseek_v4.OLDEST_TRANSFORMERS),
    reason="patch needs a later transformers for DeepSeek-V4",
)
def test_stock_deepseek_v4_runs_in_chunks_and_uses_every_expert(tmp_path, bench, monkeypatch):
    monkeypatch.setattr(race, "DEEPSEEK_CHUNK", 16)
    settings = SIZES | deepseek_v4.TINY_SETTINGS | {"model_type": "deepseek_v4", "head_dim": 64}
    write(tmp_path, settings | {"mlp_layer_types": ["hash_moe", "moe", "moe"], "index_topk": 16})
    report, printed = bench(tmp_path)
    assert "in chunks of 16" in printed
    assert by_engine(report)["patched"]["agreement"]["logit_error"] < 1e-4
    router = source.Source(str(tmp_path)).load().model.layers[0].mlp.gate
    assert router.tid2eid.unique().tolist() == [0, 1, 2, 3]


def test_an_accelerator_gives_stock_the_fastest_chunk_that_fits(monkeypatch):
    def seconds(call, *_):
        if call.args[2] > 2048:
            raise torch.OutOfMemoryError
        return {512: 3, 1024: 1, 2048: 2}[call.args[2]]

    monkeypatch.setattr(race, "seconds_per_call", seconds)
    assert [race.fastest_chunk(None, torch.empty(1, n)) for n in (100, 9000)] == [512, 1024]


def test_large_random_weights_are_filled_and_stay_tied(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_DRAWN", 101)
    model = source.Source(str(write(tmp_path, LLAMA | {"tie_word_embeddings": True}))).load()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(0.01 < w.std() < 0.03 if w.dim() > 1 else (w == 1).all() for w in model.parameters())


def test_a_model_that_is_too_large_is_offered_layers_that_fit(
    tmp_path, bench, refusal, monkeypatch
):
    monkeypatch.setattr(source, "free_bytes", lambda _: 1_500_000)
    write(tmp_path, LLAMA | {"num_hidden_layers": 40})
    assert "Pass --layers 8 " in refusal("--model", tmp_path)
    assert bench(tmp_path, "--layers", 8)[0]["layers"] == 8
    monkeypatch.setattr(source, "free_bytes", lambda _: 1000)
    assert "Even --layers 1 needs" in refusal("--model", tmp_path)


def test_a_prompt_that_is_too_large_keeps_the_shorter_ones_results(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1 << 30)
    write(tmp_path, LLAMA | {"max_position_embeddings": 1 << 24, "hidden_size": 256})
    limits, report = resource.getrlimit(resource.RLIMIT_DATA), tmp_path / "report.out"
    line = refusal("--model", tmp_path, "--tokens", 1 << 21, 8, "--json", report)
    assert "fails on 2097152 tokens" in line and "memory" in line
    assert {result["tokens"] for result in json.loads(report.read_text())["results"]} == {8}
    assert resource.getrlimit(resource.RLIMIT_DATA) == limits


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"model_type": "t5"}, [], "no causal language model"),
        ({"model_type": None}, [], "model_type None"),
        ({"hidden_size": "wide"}, [], "hidden_size"),
        ({"num_hidden_layers": 10**12}, [], "num_hidden_layers"),
        ({"dtype": "int8"}, [], "dtype is torch.int8"),
        ({}, ["--layers", 5], "has 4"),
        (QWEN, ["--layers", 3], "must be 4 or more"),
        ({}, ["--tokens", 701], "takes at most 700"),
        ({}, ["--text", __file__], "only a config"),
        ({}, ["--device", "tpu"], "expected cpu"),
        ({}, ["--device", "cuda:99"], "sees no device"),
        ({}, ["--all"], "cannot go with --model"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, options, cause, tmp_path, refusal):
    assert cause in refusal("--model", write(tmp_path, LLAMA | changes), *options)


def test_what_is_missing_is_named(tmp_path, refusal, monkeypatch):
    assert "--tokens needs --model" in refusal("--tokens", 8)
    assert "has no config.json" in refusal("--model", tmp_path)
    assert "no folder" in refusal("--model", tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "prefillkit[transformers]" in refusal("--model", tmp_path)
