"""Ranks whose weights, adapters, settings or caches differ are all told, and can carry on."""

import copy
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch import nn

from prefillkit import distributed
from prefillkit.distributed import RankMismatchError, from_pretrained, parallelize
from prefillkit.distributed.checksums import contents
from prefillkit.distributed.splitting import weights
from prefillkit.models.caches import CACHE_KEYWORD
from tests.distributed.families import each_family, family, needs_deepseek
from tests.distributed.serving import assert_same, tokens
from tests.distributed.test_other_libraries import lora, with_peft
from tests.distributed.test_replica import is_odd
from tests.distributed.world import mesh

IDS = tokens(1, 12)
UP = "model.layers.0.mlp.up_proj"


def told(cause):
    return pytest.raises(RankMismatchError, match=cause)


@contextmanager
def doubled_on_one_rank(tensor):
    tensor.mul_(1 + is_odd())
    yield
    tensor.div_(1 + is_odd())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int8])
@pytest.mark.parametrize("shape", [(2, 3), (64, 1023), (130, 512)])
def test_a_checksum_follows_the_values_and_not_the_layout(dtype, shape):
    x = (20 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(shape)
    assert contents(x) == contents(x.T.contiguous().T) == contents(shifted)
    one = x.clone()
    one[1, 1] += 1
    assert len({contents(t) for t in (x, -x, x.flip(0), x.roll(8, 1).flip(1), one)}) == 5


def step_of_an_optimizer(model):
    weight = model.get_submodule(UP).weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], fused=True).step()


def replace(model):
    model.get_submodule(UP).weight = nn.Parameter(-model.get_submodule(UP).weight, False)


CHANGES = {
    UP: [
        lambda model: model.get_submodule(UP).weight[3, 5].add_(1e-3),
        lambda model: model.get_submodule(UP).weight.data.mul_(1.01),
        lambda model: model.load_state_dict({f"{UP}.weight": torch.ones(64, 48)}, strict=False),
        step_of_an_optimizer,
        replace,
    ],
    "embed_tokens": [lambda model: model.model.embed_tokens.weight.data[77].zero_()],
    "norm.weight": [lambda model: model.model.norm.weight.data[7].add_(1)],
    "inv_freq": [lambda model: model.model.rotary_emb.inv_freq.mul_(2)],
}


def changed_later():
    model, stock = parallelize(family("qwen").build(), mesh()), family("qwen").stock()
    # As sparse a sample as a large model gets.
    with mock.patch.object(weights, "_SAMPLED_VALUES", 1):
        model(IDS)
        for name, changes in CHANGES.items():
            for change in changes:
                if is_odd():
                    change(model)
                with told(f"different weights, in .*{name}"):
                    model(IDS)
                model.load_state_dict(stock.state_dict())
                model.model.rotary_emb.inv_freq.copy_(stock.model.rotary_emb.inv_freq)
                assert_same(model(IDS).logits, stock(IDS).logits)
        # One rank's checksum is out of date, but the weights are the same.
        weight = model.get_submodule(UP).weight
        (weight.data if is_odd() else weight)[0, 1] = 0
        model(IDS)


def test_a_change_on_one_rank(world):
    world(2).run(changed_later)


def at_every_door(name):
    with torch.inference_mode():
        model = parallelize(family(name).build(), mesh())
        model(IDS)
        with doubled_on_one_rank(model.lm_head.weight):
            for call in (model, model.model, model.generate, copy.deepcopy(model)):
                with told("lm_head.weight"):
                    call(IDS)
        model.config.rms_norm_eps *= 1 + is_odd()
        with told("config.rms_norm_eps"):
            model(IDS)
        model.config.rms_norm_eps /= 1 + is_odd()
        model.config.name_or_path = f"the copy of rank {dist.get_rank()}"
        assert_same(model(IDS).logits, family(name).stock()(IDS).logits)


@each_family
def test_every_call_compares_weights_and_settings(world, name):
    world(2).run(at_every_door, name)


def tensors_read():
    model, counts = parallelize(family("qwen").build(), mesh()), []
    for change in (dict, dict, lambda: model.lm_head.weight.mul_(2)):
        change()
        with mock.patch.object(weights, "contents", wraps=contents) as read:
            model.generate(IDS, max_new_tokens=2)
        counts.append(read.call_count)
    assert counts == [len([*model.parameters(), *model.buffers()]), 0, 1]


def test_only_what_changed_is_read_again(world):
    world(2).run(tensors_read)


def different_adapters(folder):
    model = parallelize(lora(family("qwen").build(), "qwen"), mesh())
    expected, layer = model(IDS).logits, model.model.model.layers[2].linear_attn.in_proj_qkv
    steps = [
        ("in_proj_qkv.scaling", lambda: layer.scale_layer(2), layer.unscale_layer),
        ("merged_adapters", model.merge_adapter, model.unmerge_adapter),
        ("disable_adapters", lambda: layer.enable_adapters(False), lambda: None),
    ]
    for cause, do, undo in steps:
        if is_odd():
            do()
        with told(cause):
            model(IDS)
        if not is_odd():
            do()
        model(IDS)
        undo()
    layer.enable_adapters(True)
    model.requires_grad_(False)
    assert_same(model(IDS).logits, expected)

    own = folder / str(dist.get_rank())
    with doubled_on_one_rank(layer.lora_B["default"].weight):
        model.save_pretrained(own)
    model.load_adapter(own, "default")
    with told("lora_B.default.weight"):
        model.requires_grad_(False)(IDS)

    for config in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        layers = {"layer_types": ["full_attention"] * 3}
        model = parallelize(family("qwen").build(**layers), mesh())
        model = with_peft(model, config(num_virtual_tokens=3, task_type="CAUSAL_LM"))
        prompt = model.prompt_encoder["default"].embedding.weight
        with doubled_on_one_rank(prompt), told("inputs_embeds|caches"):
            model.generate(input_ids=IDS, max_new_tokens=1)


def test_adapters_that_differ(world, tmp_path):
    world(2).run(different_adapters, tmp_path)


def under_tp(name):
    stock = family(name).stock()
    cut = next(n for n, _ in stock.named_parameters() if n.endswith("up_proj.weight"))
    model = family(name).build()
    with doubled_on_one_rank(model.get_parameter(cut)):
        parallelize(model, mesh(cp=1))
    with told(f"{cut} before it was cut"):
        model(IDS)
    model.get_parameter(cut).div_(1 + is_odd())
    cache = {CACHE_KEYWORD: model(IDS)[CACHE_KEYWORD]}
    with doubled_on_one_rank(model.model.norm.weight):
        for ids, given in ((IDS[:, :1], cache), (IDS[:, :1], cache), (IDS, {})):
            with told("model.norm.weight"):
                model(ids, **given)
    expected = stock(torch.cat([IDS, IDS[:, :1]], 1)).logits[:, -1:]
    assert_same(model(IDS[:, :1], **cache).logits, expected)


@each_family
def test_tp_ranks_compare_what_they_cut_and_what_they_share(world, name):
    world(2).run(under_tp, name)


def loaded(folder, expert_parallel):
    model = from_pretrained(folder, mesh(cp=2), expert_parallel=expert_parallel)
    for name in ("mlp.gate.weight", "mlp.shared_expert.up_proj.weight"):
        with doubled_on_one_rank(model.model.layers[1].get_parameter(name)), told(name):
            model(IDS)
    return model(IDS).logits


@pytest.mark.parametrize(("ranks", "expert_parallel"), [(2, True), (4, False)])
def test_a_loaded_model(world, tmp_path, ranks, expert_parallel):
    stock = family("qwen").stock(kind="Qwen3_5MoeForCausalLM")
    stock.save_pretrained(tmp_path)
    for logits in world(ranks).run(loaded, tmp_path, expert_parallel):
        assert_same(logits, stock(IDS).logits)


def different_drafts():
    deepseek = family("deepseek")
    model = deepseek.parallel()
    draft = deepseek.build_draft(model)
    with doubled_on_one_rank(draft.e_proj.weight), told("e_proj.weight"):
        distributed.generate_speculative(model, draft, IDS, max_new_tokens=2)
    sequences = distributed.generate_speculative(model, draft, IDS, max_new_tokens=2)
    assert sequences.equal(deepseek.stock().generate(IDS, max_new_tokens=2))


@needs_deepseek
def test_drafts_that_differ(world):
    world(2).run(different_drafts)


def different_caches(name):
    model = family(name).parallel()
    for odd_step in (0, 1):
        cache = {CACHE_KEYWORD: model(IDS)[CACHE_KEYWORD]}
        model(IDS[:, :1] + odd_step * is_odd(), **cache)
        if odd_step:
            with told("caches hold different tokens"):
                model(IDS, **cache)
        else:
            model(IDS, **cache)


@each_family
def test_caches_of_one_length_that_differ_in_a_token(world, name):
    world(2).run(different_caches, name)
