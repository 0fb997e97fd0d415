"""Speculative generation on several ranks."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit.distributed import RankMismatchError, generate_speculative
from prefillkit.models.deepseek_v4.sampling import Sampler
from tests.distributed.cases import nightly
from tests.distributed.deepseek import cache_state, parallel_pair, stock
from tests.distributed.serving import assert_same
from tests.distributed.test_replica import fail_on_odd_rank, raises_on_all
from tests.distributed.world import mesh
from tests.models.deepseek_v4.test_speculative import (
    CHI_SQUARED_LIMIT,
    SMALL,
    chi_squared,
    one_process,
    prompts,
    sample,
    speculate,
)


def greedy(pair, seed, is_chunked):
    results = []
    for lengths, chunk in (([1], None), ([2], None), ([3], 2), ([4], None), ([1, 19, 2], 7)):
        settings = {"num_draft_tokens": 2, "max_new_tokens": 4 + 2 * len(lengths)}
        settings["prefill_chunk_size"] = chunk if is_chunked else None
        output = speculate(pair, prompts(lengths, seed=seed), **settings)
        results.append((output.sequences.tolist(), output.accepted.tolist()))
    assert 0 < output.accepted.sum() < output.drafted.sum()
    return results


def greedy_on_rank(options):
    replica = mesh(options.get("dp", 1), options.get("cp")).get_local_rank("dp")
    return replica, greedy(parallel_pair(**options, **SMALL), replica, is_chunked=True)


@functools.cache
def greedy_in_one_process(seed):
    return greedy(one_process(), seed, is_chunked=False)


@pytest.mark.parametrize(
    "options",
    [nightly({}), {"cp": 2, "split": "zigzag"}, nightly({"dp": 2, "exchange": "hidden"})],
    ids=str,
)
def test_ranks_draft_and_accept_what_one_process_does(world, options):
    for replica, results in world(4).run(greedy_on_rank, options):
        assert results == greedy_in_one_process(replica)


# With two drafts a step, the picks are the first token, two drafts, and the one after them.
STRAY_PICKS = {"the first token": 0, "a draft token": 2, "the accepted tokens": 3}


def with_a_stray_pick(point, consensus):
    picks, honest = itertools.count(), Sampler.pick

    def pick(sampler, weights):
        strays = next(picks) == STRAY_PICKS[point] and dist.get_rank() == 3
        return (honest(sampler, weights) + strays) % 4

    settings = {"num_draft_tokens": 2, "max_new_tokens": 6, "consensus": consensus}
    with mock.patch.object(Sampler, "pick", pick):
        try:
            output = speculate(parallel_pair(cp=2, **SMALL), prompts([13]), **settings)
        except RankMismatchError as error:
            return str(error)
    mask = torch.ones(1, 18)
    return output.sequences, cache_state(output.cache, mask), cache_state(output.draft_cache, mask)


@pytest.mark.parametrize("point", STRAY_PICKS)
def test_consensus_overrules_a_stray_rank(world, point):
    results = world(4).run(with_a_stray_pick, point, True)
    assert results[0][0].equal(stock(**SMALL).generate(**prompts([13]), max_new_tokens=6))
    for result in results:
        assert_same(result, results[0])


@pytest.mark.parametrize("point", STRAY_PICKS)
def test_without_consensus_every_rank_reports_the_stray_one(world, point):
    for message in world(4).run(with_a_stray_pick, point, False):
        assert f"ranks [0, 1, 2, 3] disagree on the tokens (checksum) at {point}" in message


def sample_on_rank():
    return sample(parallel_pair(**SMALL), seed=dist.get_rank())


def test_sampling_keeps_the_targets_distribution(world):
    first, second = world(2).run(sample_on_rank)
    assert first.equal(second)
    assert chi_squared(first) < CHI_SQUARED_LIMIT


def with_an_odd_rank():
    (model, draft), odd = parallel_pair(cp=2, **SMALL), int(dist.get_rank() == 3)
    ids = prompts([6])["input_ids"]
    for cause, options in {
        "token ids": {"input_ids": (ids + odd) % 4},
        "temperature": {"do_sample": True, "temperature": 1 + odd},
        "num_draft_tokens": {"num_draft_tokens": 1 - odd},
        "misspelled": {"misspelled": 1} if odd else {},
    }.items():
        with pytest.raises(RankMismatchError, match=cause):
            generate_speculative(model, draft, **{"input_ids": ids, **options}, max_new_tokens=3)
    with mock.patch.object(model.generation_config, "no_repeat_ngram_size", 2 + odd):
        with pytest.raises(RankMismatchError, match="no_repeat_ngram_size"):
            generate_speculative(model, draft, ids, max_new_tokens=3)
        options = {"max_new_tokens": 5, "no_repeat_ngram_size": 3}
        actual = generate_speculative(model, draft, ids, **options)
        assert actual.equal(stock(**SMALL).generate(ids, **options))
    with pytest.raises(RankMismatchError, match="streams"):
        draft(ids, torch.full((1, 6, 4, 48), 0.5 + odd))
    with pytest.raises(ValueError, match="streams has shape"):
        draft(ids, torch.zeros(1, 3 + odd, 4, 48))
    with draft.layers[0].register_forward_pre_hook(fail_on_odd_rank), raises_on_all():
        generate_speculative(model, draft, ids, max_new_tokens=3)

    model, draft = copy.deepcopy((model, draft))
    expected = speculate(one_process(), {"input_ids": ids}, max_new_tokens=5)
    actual = speculate((model, draft), {"input_ids": ids}, max_new_tokens=5)
    assert_same(actual.sequences, expected.sequences)


def test_every_rank_raises_if_one_differs_or_fails(world):
    world(4).run(with_an_odd_rank)


def with_a_foreign_forward():
    model, draft = copy.deepcopy(parallel_pair(**SMALL))
    attention = draft.layers[0].self_attn
    attention.forward = functools.partial(attention.forward)
    told = pytest.warns(UserWarning, match="forward on layers.0.self_attn")
    for length, context in ((1, told), (7, contextlib.nullcontext())):
        with context:
            actual = speculate((model, draft), prompts([length]), max_new_tokens=3)
        expected = speculate(one_process(), prompts([length]), max_new_tokens=3)
        assert_same(actual.draft_cache.layers[0].keys, expected.draft_cache.layers[0].keys)


def test_a_draft_with_another_librarys_forward_runs_whole(world):
    world(2).run(with_a_foreign_forward)
