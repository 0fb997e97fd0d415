"""Shared prefixes on a parallelized model."""

import pytest
import torch

from prefillkit import PrefixCache, forward_branches, patch
from prefillkit.distributed import parallelize
from prefillkit.models.caches import CACHE_KEYWORD
from tests.distributed.cases import nightly
from tests.distributed.families import each_family, family
from tests.distributed.serving import assert_same, only_split, tokens
from tests.distributed.world import mesh


def resumed(name, cp):
    model, stock = patch(parallelize(family(name).build(), mesh(cp=cp))), family(name).stock()
    store, first, run = PrefixCache(model), tokens(1, 200), []
    second = torch.cat([first[:, :150], tokens(1, 20, seed=1)], 1)
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    model.register_forward_pre_hook(
        lambda _, args, given: run.append(given["input_ids"].shape[1]), with_kwargs=True
    )
    for prompt in (first, second):
        run.clear()
        with only_split():
            actual = model.generate(prompt, **{CACHE_KEYWORD: store.prefill(prompt)}, **options)
        assert_same(actual.logits, stock.generate(prompt, **options).logits)
    assert sum(run) <= 100


@each_family
@pytest.mark.parametrize(("ranks", "cp"), [(2, 2), nightly(4, 2)])
def test_a_prompt_resumes_from_a_stored_one(world, name, ranks, cp):
    world(ranks).run(resumed, name, cp)


def branches(name):
    model, stock = patch(parallelize(family(name).build(), mesh())), family(name).stock()
    text, endings = tokens(1, 40)[0], [tokens(1, n, seed=n)[0] for n in (1, 5)]
    for ending, logits in zip(endings, forward_branches(model, text, endings), strict=True):
        assert_same(logits, stock(torch.cat([text, ending])[None]).logits[0, len(text) :])


@each_family
def test_branches_get_their_own_logits(world, name):
    world(2).run(branches, name)
