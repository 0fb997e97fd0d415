"""`from_pretrained` on Qwen3.5, against the stock model that was saved."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from prefillkit.distributed import from_pretrained
from prefillkit.distributed.splitting.needs import needs_of
from prefillkit.models.patching.stand_in import stand_in_of
from tests.distributed.cases import nightly
from tests.distributed.serving import Request, assert_same, serve, tokens
from tests.distributed.test_qwen3_5 import IMAGE_TOKEN, build
from tests.distributed.world import mesh

REQUEST = Request(((19, 7),), decode_steps=1)


def results_of(model):
    results = serve(model, REQUEST, lambda *_: None)
    if hasattr(model.model, "visual"):
        ids = torch.tensor([[1, IMAGE_TOKEN, 2, 3]])
        results["image"] = model(
            ids,
            pixel_values=torch.arange(96.0).view(4, 24).sin(),
            image_grid_thw=torch.tensor([[1, 2, 2]]),
            mm_token_type_ids=(ids == IMAGE_TOKEN).int(),
        ).logits
    return results


def load(folder, cp, expert_parallel=False):
    model = from_pretrained(folder, mesh(cp=cp), expert_parallel=expert_parallel)
    assert any(map(stand_in_of, model.modules()))
    held = sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))
    return results_of(model), type(model), held


def check(world, folder, model, ranks, cp, expert_parallel=False):
    """Returns the bytes that the first rank holds, and doctor's figure."""
    loaded, expected = world(ranks).run(load, folder, cp, expert_parallel), results_of(model)
    for results, cls, _ in loaded:
        assert_same(results, expected)
        assert cls is type(model)
    needs = next(m for m in needs_of(folder, ranks).meshes if m.cp_size == cp)
    return loaded[0][2], needs.weights_with_ep if expert_parallel else needs.weights


def rewrite(folder, change, **settings):
    path, config = folder / "model.safetensors", folder / "config.json"
    save_file({name: t.clone() for name, t in change(load_file(path)).items()}, path)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


@pytest.mark.parametrize(
    ("kind", "stacked", "ranks", "cp", "expert_parallel"),
    [
        ("Qwen3_5ForCausalLM", False, 2, 1, False),
        ("Qwen3_5ForConditionalGeneration", False, 2, 2, False),
        ("Qwen3_5MoeForCausalLM", False, 2, 1, False),
        nightly("Qwen3_5MoeForConditionalGeneration", True, 2, 1, False),
        ("Qwen3_5MoeForConditionalGeneration", True, 4, 2, True),
    ],
)
def test_equals_stock(world, tmp_path, kind, stacked, ranks, cp, expert_parallel):
    model = build(kind)
    model.save_pretrained(tmp_path, save_original_format=not stacked)
    rewrite(tmp_path, lambda stored: stored | {"mtp.fc.weight": torch.ones(3)})
    held, predicted = check(world, tmp_path, model, ranks, cp, expert_parallel)
    assert held == predicted


def test_a_text_model_reads_the_multimodal_names(world, tmp_path):
    model = build()
    model.save_pretrained(tmp_path)

    def nest(stored):
        nested = {name.replace("model.", "model.language_model."): t for name, t in stored.items()}
        return nested | {"model.visual.pos_embed.weight": torch.ones(3)}

    rewrite(tmp_path, nest)
    # An earlier, sharded save has left its index behind.
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    check(world, tmp_path, model, 1, 1)


@pytest.mark.parametrize("head", ["absent", "alone", "equal", "its own"])
def test_tied_embeddings(world, tmp_path, head):
    model = build(tie_word_embeddings=head != "its own")
    model.save_pretrained(tmp_path)
    left_out = {"absent": "lm_head.weight", "alone": "model.embed_tokens.weight"}.get(head)
    stored = {name: tensor for name, tensor in model.state_dict().items() if name != left_out}
    rewrite(tmp_path, lambda _: stored, tie_word_embeddings=True)
    held, predicted = check(world, tmp_path, model, 2, 1)
    assert held == predicted or head == "its own"


@pytest.mark.parametrize("block", [128, 8, 2**31])
def test_fp8(world, tmp_path, block):
    model = build("Qwen3_5MoeForCausalLM")
    model.save_pretrained(tmp_path)
    stored = model.state_dict()
    for name in [name for name in stored if "_proj" in name]:
        *stack, rows, columns = stored[name].shape
        scales = (torch.rand(*stack, -(-rows // block), -(-columns // block)) + 0.5).bfloat16()
        codes = stored[name].to(torch.float8_e4m3fn)
        spread = scales[..., torch.arange(rows)[:, None] // block, torch.arange(columns) // block]
        stored[name].copy_(codes.float() * spread.float())
        stored |= {name: codes, f"{name}_scale_inv": scales}
    scheme = {"quant_method": "fp8", "weight_block_size": [block, block]}
    rewrite(tmp_path, lambda _: stored, quantization_config=scheme)
    check(world, tmp_path, model, 2, 1)


def test_stacked_experts_that_share_a_block_are_not_packed_from_its_middle(world, tmp_path):
    """The up projection starts within the first block of rows, and ends in the second."""
    model = build("Qwen3_5MoeForCausalLM", moe_intermediate_size=96)
    model.save_pretrained(tmp_path)
    stored = model.state_dict()
    for name in [name for name in stored if name.endswith("gate_up_proj")]:
        codes = (stored[name] * 8).to(torch.float8_e4m3fn)
        scales = torch.tensor([[0.5], [4.0]]).expand(len(codes), 2, 1)
        stored[name].copy_(codes.float() * scales.repeat_interleave(128, 1)[:, :192])
        stored |= {name: codes, f"{name}_scale_inv": scales.contiguous()}
    rewrite(tmp_path, lambda _: stored, quantization_config={"quant_method": "fp8"})
    check(world, tmp_path, model, 1, 1)


def dtype_of(folder):
    return from_pretrained(folder, mesh()).dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_without_a_dtype_in_the_config_the_weights_tell(world, tmp_path, dtype):
    model = build(dtype=dtype)
    model.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda stored: stored, dtype=None)
    assert world(1).run(dtype_of, tmp_path) == [type(model).from_pretrained(tmp_path).dtype]
    assert needs_of(tmp_path, 1).model.endswith(str(dtype).replace("torch.", " in "))


def refusals(folder):
    with pytest.raises(ValueError, match="has no routed experts"):
        from_pretrained(folder, mesh(), expert_parallel=True)
    with pytest.raises(ValueError, match="exchange is 'hidden'"):
        from_pretrained(folder, mesh(), exchange="hidden")
    with pytest.raises(ValueError, match="expected a multiple of the TP size 4"):
        from_pretrained(folder, mesh(cp=1))


def test_options_that_do_not_fit_are_refused_before_any_shard_is_needed(world, tmp_path):
    build().config.save_pretrained(tmp_path)
    world(4).run(refusals, tmp_path)


def test_doctors_cache_is_what_the_model_caches(tmp_path):
    model = build()
    model.config.save_pretrained(tmp_path)
    layer = model(tokens(1, 10), use_cache=True).past_key_values.layers[1]
    size = (layer.keys.nbytes + layer.values.nbytes) / 10
    assert [m.cache_a_token for m in needs_of(tmp_path, 2).meshes] == [size, size / 2]
