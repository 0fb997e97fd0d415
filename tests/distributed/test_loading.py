"""`from_pretrained` on DeepSeek's own format, against a stock model that holds the same values."""

import copy
import functools
import json
import re
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants
from transformers import DeepseekV4ForCausalLM, DynamicCache

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit import cli, distributed
from prefillkit.distributed import RankMismatchError, from_pretrained
from prefillkit.distributed.splitting.needs import needs_of
from prefillkit.models.checkpoints import shards, weight
from prefillkit.models.linear.packed import PackedLinear
from prefillkit.models.patching.stand_in import stand_in_of
from tests.distributed.cases import nightly
from tests.distributed.deepseek import cache_state, stock
from tests.distributed.serving import Request, assert_same, left_padding, serve, tokens
from tests.distributed.test_mtp import prefill_and_decode
from tests.distributed.world import mesh
from tests.models.deepseek_v4.packed import packed, write

# The second chunk leaves some ranks without a token.
REQUEST = Request(((37, 18), (2, 2)), decode_steps=1)
PROMPTS = {"input_ids": tokens(2, 9), "attention_mask": left_padding([9, 6]), "max_new_tokens": 3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write(tmp_path_factory.mktemp(kind), kind) for kind in ("fp4", "fp8")}


def held(model):
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))


@functools.cache
def expected(kind):
    model = packed(kind)[0]
    return serve(model, REQUEST, cache_state), model.generate(**PROMPTS)


def load_and_serve(folder, cp, options):
    # Small tiles start within blocks.
    with mock.patch.object(weight, "_TILE", 9000):
        model = from_pretrained(folder, mesh(cp=cp), **options)
    assert stand_in_of(model.model) and not model.training
    experts = model.model.layers[1].mlp.experts
    numbers = [int(name) for name, _ in experts.named_children() if name.isdigit()]
    assert all(
        type(m) is PackedLinear for n in numbers for m in experts.get_submodule(str(n)).values()
    )
    return (serve(model, REQUEST, cache_state), model.generate(**PROMPTS)), numbers, held(model)


@pytest.mark.parametrize(
    ("kind", "ranks", "cp", "options"),
    [
        ("fp4", 1, 1, {"expert_parallel": True}),
        ("fp8", 2, 1, {}),
        nightly("fp4", 2, 2, {"exchange": "hidden"}),
        nightly("fp8", 4, 4, {"expert_parallel": True}),
        ("fp4", 4, 2, {"expert_parallel": True, "split": "zigzag"}),
        nightly("fp4", 4, 1, {}),
    ],
    ids=str,
)
def test_equals_stock_and_holds_what_doctor_says(world, folders, kind, ranks, cp, options):
    results = world(ranks).run(load_and_serve, folders[kind], cp, options)
    outputs, numbers, sizes = zip(*results, strict=True)
    for output in outputs:
        assert_same(output, expected(kind))
    is_spread = "expert_parallel" in options and cp > 1
    assert sorted(n for own in numbers for n in own) == sorted(
        [*range(6)] * (1 if is_spread else cp)
    )
    needs = next(m for m in needs_of(folders[kind], ranks).meshes if m.cp_size == cp)
    # One matrix of each layer has wider scales than the config announces.
    surplus = 3 * 256 * 5 * 3 if kind == "fp4" else 0
    assert 0 <= max(sizes) - (needs.weights_with_ep if is_spread else needs.weights) <= surplus


def logits_on_tp_ranks(folder):
    model = from_pretrained(folder, mesh(cp=1))
    shared = model.model.layers[0].mlp.shared_experts
    return model(tokens(1, 9)).logits, type(shared.up_proj), type(shared.down_proj)


def test_weights_whose_blocks_tp_would_cut_are_dequantized(world, folders):
    for logits, *kinds in world(4).run(logits_on_tp_ranks, folders["fp4"]):
        assert_same(logits, packed()[0](tokens(1, 9)).logits)
        assert PackedLinear not in kinds


def unsplit_calls(folder):
    model, ids = from_pretrained(folder, mesh(), expert_parallel=True), tokens(1, 9)
    with pytest.warns(UserWarning, match="not split"):
        output = model(ids, output_attentions=True)
    assert_same(output.logits, packed()[0](ids).logits)
    with pytest.raises(RankMismatchError, match=r"token ids .* a decode step"):
        model(torch.tensor([[dist.get_rank()]]), cache=output.past_key_values)


def test_spread_experts_serve_a_whole_prefill_and_need_the_same_decode(world, folders):
    world(2).run(unsplit_calls, folders["fp4"])


def speculate(folder, cp, expert_parallel):
    model = from_pretrained(folder, mesh(cp=cp), expert_parallel=expert_parallel)
    draft = distributed.MtpDraft.from_pretrained(folder, model)
    # Copies run on the same ranks, and a cast leaves the packed weights alone.
    model, draft = (each.double().float() for each in copy.deepcopy((model, draft)))
    drafted = prefill_and_decode(model, draft, [9, 4])[0]
    output = distributed.generate_speculative(model, draft, num_draft_tokens=2, **PROMPTS)
    return drafted, output, held(draft.layers[0].mlp.experts)


@pytest.mark.parametrize(("ranks", "cp", "expert_parallel"), [nightly(2, 1, False), (4, 2, True)])
def test_the_draft_spreads_its_packed_experts_too(world, folders, ranks, cp, expert_parallel):
    model, draft, stored = packed()
    results = world(ranks).run(speculate, folders["fp4"], cp, expert_parallel)
    drafted = prefill_and_decode(model, draft, [9, 4])[0]
    for result in results:
        assert_same(result[:2], (drafted, expected("fp4")[1]))
    experts = (tensor for name, tensor in stored.items() if name.startswith("mtp.0.ffn.experts"))
    assert sum(result[2] for result in results) == sum(tensor.nbytes for tensor in experts)


def early_draft(folder):
    model, expected, _ = packed()
    inputs = tokens(1, 9), torch.ones(1, 9, 4, 160).cumsum(1).sin()
    draft = distributed.MtpDraft.from_pretrained(folder, copy.deepcopy(model))
    assert_same(draft(*inputs).logits, expected(*inputs).logits)
    distributed.parallelize(draft.target, mesh(cp=1))
    assert_same(draft(*inputs).logits, expected(*inputs).logits)


def test_a_packed_draft_follows_a_model_that_is_parallelized_later(world, folders):
    world(2).run(early_draft, folders["fp4"])


def bytes_read(folder):
    """Besides the row of each matrix that ranks compare."""
    read, sizes = shards.Stored.read, {}

    def counting(self, start, stop):
        rows = read(self, start, stop)
        sizes[self.name] = sizes.get(self.name, 0) + rows.nbytes
        return rows

    with mock.patch.object(shards.Stored, "read", counting):
        from_pretrained(folder, mesh(cp=1))
    return sizes


def test_a_rank_reads_only_its_share(world, folders):
    stored = packed()[2]
    for rank, sizes in enumerate(world(2).run(bytes_read, folders["fp4"])):
        experts = {int(match[1]) for name in sizes if (match := re.search(r"experts\.(\d)", name))}
        assert experts == set(range(rank, 6, 2))
        for name in ("head.weight", "layers.0.attn.wq_b.weight", "layers.2.attn.wo_a.weight"):
            assert sizes[name] == stored[name].nbytes // 2


def refuse(folders, message, options):
    """`folders` and `options` have one for each rank."""
    rank = dist.get_rank()
    with pytest.raises((OSError, ValueError, TypeError), match=re.escape(message)) as caught:
        from_pretrained(folders[rank], mesh(), **{"expert_parallel": True} | options[rank])
    return caught.type


def first_logits(folder, **options):
    return from_pretrained(folder, mesh(), **options)(tokens(1, 5)).logits


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def dangle(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("expert-5.safetensors", lambda path: path.unlink()),
        ("expert-5.safetensors", lambda path: cut(path, -1)),
        ("expert-5.safetensors", lambda path: cut(path, 0)),
        ("rest.safetensors", lambda path: path.write_text("version https://git-lfs")),
        ("model.safetensors.index.json", lambda path: path.unlink()),
        ("model.safetensors.index.json", lambda path: path.write_text("{}")),
        ("config.json", lambda path: path.unlink()),
        ("config.json", lambda path: cut(path, 50)),
        ("config.json", dangle),
        ("adapter_config.json", lambda path: path.write_text("{}")),
        ("generation_config.json", lambda path: path.write_text("[]")),
    ],
)
def test_one_ranks_bad_file_is_named_on_all(world, folders, tmp_path, file, damage):
    broken = shutil.copytree(folders["fp4"], tmp_path / "copy")
    damage(broken / file)
    assert world(2).run(refuse, [folders["fp4"], broken], file, [{}, {}])[0] is RankMismatchError


def load_drafts(folders):
    model = from_pretrained(folders[0], mesh())
    with pytest.raises((OSError, RankMismatchError), match=r"mtp\.safetensors"):
        distributed.MtpDraft.from_pretrained(folders[dist.get_rank()], model)
    distributed.MtpDraft.from_pretrained(folders[0], model)


def test_one_ranks_cut_draft_is_named_on_all(world, folders, tmp_path):
    broken = shutil.copytree(folders["fp4"], tmp_path / "copy")
    cut(broken / "mtp.safetensors", -1)
    world(2).run(load_drafts, [folders["fp4"], broken])


def adapt(folder):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(from_pretrained(folder, mesh()), LoraConfig(target_modules="all-linear"))
    with torch.no_grad(), pytest.raises(ValueError, match="cannot reach packed weights"):
        model(tokens(1, 5))


def test_an_adapter_that_would_be_dropped_is_refused(world, folders):
    pytest.importorskip("peft")
    world(2).run(adapt, folders["fp4"])


W2, WKV = "layers.1.ffn.experts.5.w2", "layers.2.attn.wkv"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({f"{W2}.weight": None}, {}, f"lacks {W2}.weight"),
        ({f"{W2}.scale": None}, {}, f"no {W2}.scale"),
        ({f"{WKV}.weight": None}, {}, f"lacks {WKV}.weight"),
        ({"layers.1.attn.kv_norm.weight": None}, {}, "lacks layers.1.attn.kv_norm.weight"),
        ({"layers.0.ffn.gate.tid2eid": None}, {}, "lacks layers.0.ffn.gate.tid2eid"),
        ({"head.weight": None}, {}, "lacks head.weight"),
        ({"layers.3.attn_norm.weight": torch.ones(160)}, {}, "has layers.3.attn_norm.weight"),
        ({"model.norm.weight": torch.ones(160)}, {}, "both hold model.norm.weight"),
        ({f"{WKV}.weight": torch.ones(32, 160)}, {}, f"has {WKV}.scale"),
        ({f"{W2}.weight": torch.ones(160, 256).char()}, {}, f"{W2}.weight in expert-5"),
        ({f"{WKV}.scale": torch.ones(1, 1)}, {}, f"{WKV}.scale in rest.safetensors has shape"),
        ({f"{WKV}.scale": torch.ones(1, 2).int()}, {}, f"{WKV}.scale is torch.int32"),
        ({"norm.weight": torch.ones(160).int()}, {}, "norm.weight is torch.int32"),
        ({}, {"model_type": "llama"}, "model_type is 'llama'"),
        ({}, {"hidden_size": "wide"}, "config.json does not describe"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({}, {"quantization_config": "fp8"}, "quantization_config is 'fp8'"),
        ({}, {"expert_dtype": "nvfp4"}, "expert_dtype is 'nvfp4'"),
        ({}, {"n_routed_experts": 10**9}, "n_routed_experts is 1000000000, expected from 1 to"),
        ({}, {"num_local_experts": 10**9}, "n_routed_experts is 1000000000"),
        ({}, {"compress_rate_csa": 0}, "compress rate of compressed_sparse_attention is 0"),
        ({}, {"dtype": "float64"}, "dtype is torch.float64"),
        ({}, {"transformers_weights": "other.safetensors"}, "sets transformers_weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(world, tmp_path, changes, settings, message):
    world(2).run(refuse, [write(tmp_path, "fp4", changes, **settings)] * 2, message, [{}, {}])


def test_bad_calls_raise_on_all_and_the_mesh_stays_usable(world, folders, tmp_path):
    good = folders["fp4"]
    other = write(tmp_path, changes={"norm.weight": torch.ones(160)})
    # A merged adapter changes matrices, and no norm.
    merged = write(tmp_path / "merged", changes={"head.weight": packed()[2]["head.weight"] * 2})
    for sources, message, options in [
        ([good, merged], "disagree on the weights", [{}, {}]),
        ([good, other], "disagree on the weights", [{}, {}]),
        ([good, good], "disagree on expert_parallel", [{}, {"expert_parallel": False}]),
        ([good, good], "dtype is torch.int8", [{"dtype": torch.int8}] * 2),
        ([good, good], "split is 'even'", [{"split": "even"}] * 2),
        ([good, tmp_path / "absent"], "there is no folder", [{}, {}]),
        ([good / "config.json", good], "is a file", [{}, {}]),
        ([good, None], "name_or_folder is NoneType", [{}, {}]),
    ]:
        world(2).run(refuse, sources, message, options)
    for logits in world(2).run(first_logits, good):
        assert_same(logits, packed()[0](tokens(1, 5)).logits)


def from_cached_hub(cache):
    with mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=True):
        model = from_pretrained("maker/tiny", mesh(), revision="v1")
        with pytest.raises(OSError, match=r"mtp\.safetensors of maker/tiny"):
            distributed.MtpDraft.from_pretrained("maker/tiny", model, revision="v1")
        with pytest.raises(OSError, match=r"config\.json of maker/tiny"):
            from_pretrained("maker/tiny", mesh(), revision="v2")
    return model(tokens(1, 5)).logits, model.generation_config.eos_token_id, model.name_or_path


def test_reads_the_hubs_cache_with_its_links_and_marked_json(world, tmp_path):
    repository, commit = tmp_path / "models--maker--tiny", "c" * 40
    blobs, snapshot = write(repository / "blobs"), repository / "snapshots" / commit
    (blobs / "mtp.safetensors").unlink()
    (blobs / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    for path in blobs.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig")
    for folder in (snapshot, repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "v1").write_text(commit)
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    [(logits, *rest)] = world(1).run(from_cached_hub, tmp_path)
    assert_same(logits, packed()[0](tokens(1, 5)).logits)
    assert rest == [[3, 4], "maker/tiny"]


def misuse(folder, output):
    model = from_pretrained(folder, mesh(), dtype=torch.bfloat16)
    for module in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match="packed weights"):
            module.save_pretrained(output)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*q_a_proj\.codes"):
        copy.deepcopy(packed()[0]).load_state_dict(model.state_dict())
    logits, reference = model(tokens(1, 1)).logits, packed()[0](tokens(1, 1)).logits
    assert logits.dtype == torch.bfloat16 and (logits - reference).norm() < 0.05 * reference.norm()
    codes = {name: t.clone() for name, t in model.named_buffers() if t.dtype == torch.uint8}
    cast = model.half().to(torch.float32).state_dict()
    torch.testing.assert_close({name: cast[name] for name in codes}, codes)
    with pytest.raises(RuntimeError, match="no backward pass"):
        model.model.layers[1].mlp(torch.ones(1, 1, 160, requires_grad=True))
    with pytest.raises(RuntimeError, match="packed weights were cast"):
        model.model.layers[0].mlp.shared_experts.type(torch.float32)(torch.ones(1, 160))


def test_packed_weights_are_not_saved_cast_or_mistaken(world, folders, tmp_path):
    world(1).run(misuse, folders["fp4"], tmp_path)
    assert not list(tmp_path.iterdir())


def reload(folder, output):
    model = from_pretrained(folder, mesh(), dtype=torch.bfloat16)
    model.save_pretrained(output)
    expected = DeepseekV4ForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for loaded in (model, DeepseekV4ForCausalLM.from_pretrained(output)):
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(dict(loaded.named_buffers()), dict(expected.named_buffers()))


def sharded_logits(folder, cp, expert_parallel):
    model = from_pretrained(folder, mesh(cp=cp), expert_parallel=expert_parallel)
    with pytest.raises(RuntimeError, match="this rank holds only"):
        model.model.save_pretrained(folder)
    return model(tokens(1, 9)).logits


@pytest.mark.parametrize("original_names", [True, False])
def test_reads_what_transformers_saved(world, tmp_path, original_names):
    saved = tmp_path / "saved"
    stock().save_pretrained(saved, save_original_format=original_names, max_shard_size="200KB")
    world(1).run(reload, saved, tmp_path / "again")
    for cp, expert_parallel in ((1, False), (2, True)):
        for logits in world(2).run(sharded_logits, saved, cp, expert_parallel):
            assert_same(logits, stock()(tokens(1, 9)).logits)


def cache_bytes(model, length):
    cache = DynamicCache(config=model.config)
    model(tokens(1, length), cache=cache)
    streams = (getattr(layer, "compressed_states", {}).values() for layer in cache.layers)
    return sum(entries.nbytes for each in streams for entries in each)


def test_doctor_needs_only_the_config(folders, tmp_path, capsys):
    shutil.copy(folders["fp4"] / "config.json", tmp_path)
    assert cli.main(["doctor", "--model", str(tmp_path), "--ranks", "6"]) == 0
    report = capsys.readouterr().out
    assert "in float32, with FP4 experts" in report
    assert re.findall(r"cp(\d) x tp(\d) .* MiB with expert_parallel", report) == [
        ("6", "1"),
        ("3", "2"),
    ]
    growth = cache_bytes(packed()[0], 64) - cache_bytes(packed()[0], 32)
    assert f" {growth / 32:g} B of cache a token" in report

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert cli.main(["doctor", "--model", str(tmp_path)]) == 1
    assert "PROBLEM: config.json's model_type is 'llama'" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        cli.main(["doctor", "--ranks", "2"])
