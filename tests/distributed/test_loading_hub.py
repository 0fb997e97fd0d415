"""`from_pretrained` and `doctor` against a hub that fails, or holds what they must refuse."""

import json
import re
import threading

import pytest
import torch
import torch.distributed as dist

from prefillkit import distributed
from prefillkit.distributed import from_pretrained
from prefillkit.distributed.splitting.needs import needs_of
from prefillkit.models.checkpoints.files import Files
from tests.distributed.families import LACKS_DEEPSEEK, REASON
from tests.distributed.mock_hub import NAME, Hub, reaching
from tests.distributed.test_qwen3_5 import build
from tests.distributed.world import mesh

INDEX, GENERATION = "model.safetensors.index.json", "generation_config.json"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


@pytest.fixture
def hub(tmp_path):
    model = build("Qwen3_5MoeForCausalLM", torch.bfloat16)
    model.generation_config.eos_token_id = [3, 4]
    model.save_pretrained(tmp_path / "served", max_shard_size="40KB")
    hub = Hub(tmp_path / "served")
    yield hub
    hub.close()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(url, home, options=None, network=None):
    with reaching(url, home, **network or {}):
        try:
            model = from_pretrained(NAME, mesh(), **options or {})
        except (OSError, ValueError) as error:
            return f"{type(error).__name__}: {error}"
    return model.dtype, model.generation_config.eos_token_id


LOADED = (torch.bfloat16, [3, 4])


@pytest.mark.parametrize(
    "file", [GENERATION, INDEX, "adapter_config.json", "hf_quant_config.json", "model.safetensors"]
)
def test_a_failure_is_not_a_missing_file(world, hub, tmp_path, file):
    causes = {code: str(code) for code in (401, 403, 429, 500, 503)}
    for fault, cause in (causes | {"hang up": "disconnected"}).items():
        hub.faults = {file: fault}
        [error] = world(1).run(load, hub.url, tmp_path)
        assert re.match(rf"OSError: cannot get {file} of {NAME}: .*{cause}", error, re.DOTALL)
    assert not hub.shards_sent
    hub.faults = {}
    assert world(1).run(load, hub.url, tmp_path) == [LOADED]


def test_nor_is_a_timeout_or_a_hub_that_has_gone(hub, tmp_path):
    files = Files(NAME)
    with reaching(hub.url, tmp_path):
        files.require("config.json")
    hub.faults = {GENERATION: "stall"}
    with reaching(hub.url, tmp_path, timeout=0.05), pytest.raises(OSError, match="Timeout"):
        files.find(GENERATION)
    hub.close()
    # huggingface_hub 1.5 retries on the client that it has just closed.
    cause = r"(?s)ConnectError.*HF_HUB_OFFLINE|client has been closed"
    with reaching(hub.url, tmp_path), pytest.raises(OSError, match=cause):
        files.find(GENERATION)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_missing_file_is_missing_also_offline(world, hub, tmp_path, is_mirror):
    hub.is_mirror = is_mirror
    (hub.folder / GENERATION).unlink()
    for network in ({}, {"offline": True}):
        assert world(1).run(load, hub.url, tmp_path, {}, network) == [(torch.bfloat16, None)]


def test_a_full_cache_outlasts_the_hub(world, hub, tmp_path):
    assert world(1).run(load, hub.url, tmp_path) == [LOADED]
    hub.close()
    assert world(1).run(load, hub.url, tmp_path) == [LOADED]


def test_shards_come_in_parallel_and_once_a_host(world, hub, tmp_path):
    three_at_once = threading.Event()

    def wait_for_others():
        if len(hub.shards_sent) >= 3:
            three_at_once.set()
        waits.append(three_at_once.wait(20))

    waits, hub.before_shard = [], wait_for_others
    assert world(2).run(load, hub.url, tmp_path) == [LOADED] * 2
    assert all(waits)
    assert sorted(hub.shards_sent) == sorted(p.name for p in hub.folder.glob("*.safetensors"))


def test_token_and_cache_dir(world, hub, tmp_path):
    hub.token = "sesame"
    edit(hub.folder / "config.json", dtype=None)
    for token in (None, "wrong", "two\nlines"):
        [error] = world(1).run(load, hub.url, tmp_path, {"token": token})
        assert re.search("401|token is not one line", error) and "lines" not in error
    options = {"token": "sesame\n", "cache_dir": tmp_path / "own"}
    assert world(1).run(load, hub.url, tmp_path, options) == [LOADED]
    assert list((tmp_path / "own").rglob("*.safetensors"))
    assert not (tmp_path / "default").exists()


@pytest.mark.skipif(LACKS_DEEPSEEK, reason=REASON)
def test_the_draft_takes_them_too_and_checks_the_index(hub, tmp_path):
    from tests.models.deepseek_v4.packed import packed, write

    hub.folder, hub.token = write(tmp_path / "other", changes={"mtp.0.hnorm.weight": None}), "key"
    with reaching(hub.url, tmp_path):
        with pytest.raises(ValueError, match=r"lacks mtp\.0\.hnorm"):
            distributed.MtpDraft.from_pretrained(NAME, packed()[0], token="key")
        write(hub.folder)
        distributed.MtpDraft.from_pretrained(NAME, packed()[0], token="key", cache_dir=tmp_path)
    assert hub.shards_sent == ["mtp.safetensors"]


def test_doctor_reads_a_missing_dtype_from_one_header(hub, tmp_path):
    edit(hub.folder / "config.json", dtype=None)
    with reaching(hub.url, tmp_path):
        assert needs_of(NAME, 1).model.endswith("in bfloat16")
    assert not hub.shards_sent


def configured(**changes):
    return lambda folder: edit(folder / "config.json", **changes)


def quantized(**changes):
    return configured(quantization_config=FP8 | changes)


def written(file, **content):
    return lambda folder: (folder / file).write_text(json.dumps(content))


def indexed(change):
    def rewrite(folder):
        edit(
            folder / INDEX,
            weight_map=change(json.loads((folder / INDEX).read_text())["weight_map"]),
        )

    return rewrite


HEAD = "lm_head.weight"
REFUSED = {
    "moe_quant_algo is 'NVFP4'": quantized(moe_quant_algo="NVFP4", quant_algo="MIXED_PRECISION"),
    "'modelopt' and its quant_algo is 'NVFP4'": quantized(
        quant_method="modelopt", quant_algo="NVFP4"
    ),
    "quant_method is 'compressed-tensors'": quantized(quant_method="compressed-tensors"),
    "quantized_layers is": quantized(quantized_layers={"lm_head": {"quant_algo": "NVFP4"}}),
    "fmt is 'e5m2'": quantized(fmt="e5m2"),
    "activation_scheme is 'static'": quantized(activation_scheme="static"),
    "weight_block_size is None": quantized(weight_block_size=None),
    "quant_method is 'gptq'": configured(
        text_config={"quantization_config": {"quant_method": "gptq"}}
    ),
    "quantization is {'bits': 4}": configured(quantization={"bits": 4}),
    "hf_quant_config.json's quant_algo is 'NVFP4'": written(
        "hf_quant_config.json", quantization={"quant_algo": "NVFP4"}
    ),
    "has lm_head.weight_scale_2": indexed(lambda old: old | {f"{HEAD}_scale_2": old[HEAD]}),
    f"lacks {HEAD}": indexed(lambda old: {name: old[name] for name in old if name != HEAD}),
    "lacks model.layers.0.mlp.experts.": configured(num_experts=64),
    "num_experts is 1000000000": configured(num_experts=10**9),
    "num_experts_per_tok is 99": configured(num_experts_per_tok=99),
    "num_hidden_layers is 1000000000": configured(num_hidden_layers=10**9, layer_types=None),
    "depth is 1000000000": configured(vision_config={"depth": 10**9}),
    "num_labels is 1000000000": configured(num_labels=10**9),
    "'relu'": configured(hidden_act="relu"),
    "linear_key_head_dim is 0": configured(linear_key_head_dim=0),
    "rms_norm_eps is nan": configured(rms_norm_eps=float("nan")),
    "do_sample holds 'false'": written(GENERATION, do_sample="false"),
    "eos_token_id holds '4'": written(GENERATION, eos_token_id=[3, "4"]),
    "bad setting for generate": written(GENERATION, max_new_tokens=-1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_doctor_and_the_loader_refuse_before_the_download(world, hub, tmp_path, message):
    REFUSED[message](hub.folder)
    with reaching(hub.url, tmp_path), pytest.raises(ValueError, match=re.escape(message)):
        needs_of(NAME, 1)
    assert message in world(1).run(load, hub.url, tmp_path)[0]
    assert not hub.shards_sent


def test_no_shard_is_downloaded_if_one_is_missing(world, hub, tmp_path):
    (last := max(hub.folder.glob("*.safetensors"))).unlink()
    assert f"there is no {last.name}" in world(1).run(load, hub.url, tmp_path)[0]
    assert not hub.shards_sent


def load_with_one_bad_token(url, home):
    rank = dist.get_rank()
    return load(url, home / str(rank), {"token": ["sesame", "wrong"][rank]})


def test_nor_if_another_rank_has_failed(world, hub, tmp_path):
    hub.token = "sesame"
    assert all("401" in error for error in world(2).run(load_with_one_bad_token, hub.url, tmp_path))
    assert not hub.shards_sent
