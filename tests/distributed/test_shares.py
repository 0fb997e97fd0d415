"""A rank's share of the weights is never saved as the whole."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_model

from prefillkit.distributed import from_pretrained, parallelize
from tests.distributed.families import each_family, family, needs_deepseek
from tests.distributed.serving import assert_same, tokens
from tests.distributed.test_other_libraries import with_peft
from tests.distributed.world import mesh

IDS = tokens(1, 9)


def refused():
    return pytest.raises(RuntimeError, match="this rank holds only its")


def each_module_is_whole_or_refuses(model, stock):
    refusals = 0
    for path, module in model.named_modules():
        try:
            state = module.state_dict()
        except RuntimeError as error:
            assert "holds only its share" in str(error)
            refusals += 1
        else:
            # An expert that is dealt out whole has no module of its own in the stock model.
            if ".experts." not in path:
                assert_same(state, stock.get_submodule(path).state_dict())
    assert refusals


def sharded(name, folder):
    model = family(name).parallel(cp=1)
    for each in (model, copy.deepcopy(model)):
        each_module_is_whole_or_refuses(each, family(name).stock())
    with refused():
        save_model(model, folder / "model.safetensors")
    with refused():
        model.save_pretrained(folder)
    share = model.state_dict(keep_vars=True)
    assert len(share["lm_head.weight"]) == 96 // 2
    model.load_state_dict(share)
    assert_same(family(name).parallel().state_dict(), family(name).stock().state_dict())


@each_family
def test_tp(world, name, tmp_path):
    world(2).run(sharded, name, tmp_path)
    assert not list(tmp_path.iterdir())


def spread(folder):
    model = from_pretrained(folder, mesh(), expert_parallel=True)
    each_module_is_whole_or_refuses(model, family("qwen").stock(kind="Qwen3_5MoeForCausalLM"))


def test_spread_experts(world, tmp_path):
    family("qwen").stock(kind="Qwen3_5MoeForCausalLM").save_pretrained(tmp_path)
    world(2).run(spread, tmp_path)


def adapter_and_draft(folder):
    deepseek = family("deepseek")
    config = peft.LoraConfig(target_modules=["q_a_proj"], init_lora_weights=False)
    whole, own = with_peft(deepseek.build(), config), folder / str(dist.get_rank())
    whole.save_pretrained(own)
    model = parallelize(deepseek.build(), mesh(cp=1))
    draft = deepseek.build_draft(deepseek.build())
    parallelize(draft.target, mesh(cp=1))
    draft(IDS, torch.zeros(1, 9, 4, 48))
    with refused():
        draft.state_dict()

    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(model), own)
    model.load_adapter(own)
    for each in (wrapped, model):
        assert_same(each.requires_grad_(False)(IDS).logits, whole(IDS).logits)
        with refused():
            each.save_pretrained(own / "again", save_embedding_layers=True)


@needs_deepseek
def test_an_adapter_loads_onto_shares_but_they_are_not_saved_with_it(world, tmp_path):
    world(2).run(adapter_and_draft, tmp_path)
    assert not list(tmp_path.glob("*/again/*.safetensors"))
