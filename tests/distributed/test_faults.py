"""Mistakes and failures end in an error on every rank, never in a hang."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import DynamicCache

from prefillkit.distributed import RankMismatchError, init_mesh, parallelize, supported_models
from tests.distributed.deepseek import build, parallel, stock
from tests.distributed.serving import assert_same, left_padding, tokens
from tests.distributed.world import World, mesh


def test_other_models_get_the_list_of_supported_ones():
    # An earlier transformers lacks the newest family.
    missing = [name for name in supported_models() if not hasattr(transformers, name)]
    assert missing in ([], ["LaraMiniForCausalLM", "LaraMiniModel"])
    lookalike = type("DeepseekV4ForCausalLM", (torch.nn.Module,), {})
    for model in (torch.nn.Linear(1, 1), lookalike()):
        with pytest.raises(TypeError, match=f"does not support.*{', '.join(supported_models())}"):
            parallelize(model, None)


def refusals_at_start():
    with pytest.raises(ValueError, match="world size is 4, expected a multiple"):
        init_mesh(cp_size=3)
    with pytest.raises(TypeError, match="expected init_mesh's DeviceMesh"):
        parallelize(build(), mesh()["cp"])
    with pytest.raises(ValueError, match="exchange is 'ring'"):
        parallelize(build(), mesh(), exchange="ring")
    with pytest.raises(ValueError, match="already parallelized"):
        parallelize(parallel(), mesh())
    with pytest.raises(RuntimeError, match="only its TP share"):
        parallel(cp=2).save_pretrained("unused")
    for name, value in (("o_groups", 2), ("moe_intermediate_size", 30)):
        model = build(**{name: value})
        with pytest.raises(ValueError, match=f"{name} is {value}, expected a multiple of the TP"):
            parallelize(model, mesh(cp=1))
        assert_same(model.state_dict(), build(**{name: value}).state_dict())


def test_refusals_at_start(world):
    world(4).run(refusals_at_start)


def refusals_at_a_prefill():
    model, ids = parallel(), tokens(1, 6)
    with pytest.raises(ValueError, match="no tokens"):
        model(ids[:, :0])
    with pytest.raises(RuntimeError, match="no backward pass"):
        model(inputs_embeds=torch.zeros(1, 6, 48, requires_grad=True))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        model(ids)
    cache = model(ids).cache
    with pytest.raises(ValueError, match=r"attention_mask has shape \(1, 6\), expected \(1, 12\)"):
        model(ids, attention_mask=torch.ones_like(ids), cache=cache)
    assert cache.get_seq_length() == 6


def test_refusals_at_a_prefill(world):
    world(2).run(refusals_at_a_prefill)


def cached(model, length):
    cache = DynamicCache(config=model.config)
    stock()(tokens(1, length), cache=cache)
    return cache


# What one rank does differently -> the call, given whether this rank is the odd one.
MISMATCHES = {
    "number of new tokens": lambda model, odd: model(tokens(1, 20 + odd)),
    "new tokens at .*1": lambda model, odd: model(tokens(1, 1 if odd else 20)),
    "new tokens at .*0": lambda model, odd: model(tokens(1, 0 if odd else 20)),
    "batch size": lambda model, odd: model(tokens(1 + odd, 20)),
    "cached tokens": lambda model, odd: model(tokens(1, 9), cache=cached(model, 4 + odd)),
    "token ids": lambda model, odd: model(tokens(1, 20, seed=odd)),
    "attention_mask": lambda model, odd: model(tokens(2, 9), left_padding([9, 3 + odd])),
    "position_ids": lambda model, odd: model(tokens(1, 9), None, torch.arange(9)[None] + odd),
    "logits_to_keep": lambda model, odd: model(tokens(1, 20), logits_to_keep=odd),
    "prompt's length": lambda model, odd: model.generate(tokens(1, 5 + odd), max_new_tokens=2),
    "max_length": lambda model, odd: model.generate(tokens(1, 5), max_new_tokens=2 + odd),
    "out of step": lambda model, odd: (model.generate if odd else model)(tokens(1, 5)),
}


def mismatch(name):
    model = parallel(cp=2)
    with pytest.raises(RankMismatchError, match=name):
        MISMATCHES[name](model, int(dist.get_rank() == 3))
    assert_same(model(tokens(1, 20)).logits, stock()(tokens(1, 20)).logits)


@pytest.mark.parametrize("name", MISMATCHES)
def test_ranks_with_different_inputs_all_raise_and_carry_on(world, name):
    world(4).run(mismatch, name)


def prefill_while_a_rank_fails(how, timeout):
    model = build()
    dist.barrier()
    parallelize(model, init_mesh(cp_size=3, timeout=timeout))
    if dist.get_rank() == 1:
        model.model.layers[1].register_forward_pre_hook(lambda *_: os.kill(os.getpid(), how))
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"ranks \[0, 1, 2\] failed: one of them died"):
        model(tokens(1, 60))
    return time.monotonic() - start


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_the_others_raise_when_a_rank_fails_mid_prefill(tmp_path, how):
    """The default group waits for half an hour, so only the mesh's timeout can end this."""
    doomed = World(3, tmp_path)
    try:
        waited = doomed.run(prefill_while_a_rank_fails, how, 4, ranks=[0, 2])
    finally:
        doomed.close()
    if how == signal.SIGSTOP:
        assert max(waited) >= 4
