"""Speculative generation on several ranks."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from prefillkit.distributed import RankMismatchError
from prefillkit.models.deepseek_v4.sampling import Sampler
from tests.distributed.deepseek import cache_state, parallel_pair, stock
from tests.distributed.serving import assert_same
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


def greedy_on_rank(options):
    pair = parallel_pair(**options, **SMALL)
    replica = mesh(options.get("dp", 1), options.get("cp")).get_local_rank("dp")
    for lengths, chunk in (([1], None), ([2], None), ([3], 2), ([4], None), ([1, 19, 2], 7)):
        inputs = prompts(lengths, seed=replica)
        settings = {"num_draft_tokens": 2, "max_new_tokens": 4 + 2 * len(lengths)}
        output = speculate(pair, inputs, prefill_chunk_size=chunk, **settings)
        expected = speculate(one_process(), inputs, **settings)
        assert output.sequences.equal(expected.sequences)
        assert output.accepted.equal(expected.accepted)
    assert 0 < output.accepted.sum() < output.drafted.sum()


@pytest.mark.parametrize(
    "options", [{}, {"cp": 2, "split": "zigzag"}, {"dp": 2, "exchange": "hidden"}], ids=str
)
def test_ranks_draft_and_accept_what_one_process_does(world, options):
    world(4).run(greedy_on_rank, options)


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
