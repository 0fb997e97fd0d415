import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from prefillkit.distributed import plan_prefill
from tests.distributed.world import mesh

SPLITS = ["contiguous", "zigzag"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
batches = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 99)), max_size=6)


def plans(q_lens, prefix_lens, cp, split="contiguous"):
    return [plan_prefill(q_lens, prefix_lens, cp, rank, split) for rank in range(cp)]


def field(ranks, name):
    return [getattr(plan, name).tolist() for plan in ranks]


@pytest.mark.parametrize(
    ("arguments", "rows", "q_lens", "kv_lens"),
    [
        (([145], [0], 2), [range(73), range(73, 145)], [[73], [72]], [[73], [145]]),
        (([20], [80], 2), [range(10), range(10, 20)], [[10], [10]], [[90], [100]]),
        (([5], [3], 4), [[0, 1], [2, 3], [4], []], [[2], [2], [1], [0]], [[5], [7], [8], [8]]),
        (([3, 4], [0, 6], 2), [[0, 1, 3, 4], [2, 5, 6]], [[2, 2], [1, 2]], [[2, 8], [3, 10]]),
        (([7], [0], 2, "zigzag"), [[0, 1, 6], [2, 3, 4, 5]], [[2, 1], [2, 2]], [[2, 7], [4, 6]]),
    ],
)
def test_worked_examples(arguments, rows, q_lens, kv_lens):
    ranks = plans(*arguments)
    assert field(ranks, "rows") == [list(owned) for owned in rows]
    assert field(ranks, "q_lens") == q_lens
    assert field(ranks, "kv_lens") == kv_lens


def test_restore_example():
    assert plan_prefill([3, 4], [0, 6], 2, 0).restore.tolist() == [0, 1, 4, 2, 3, 5, 6]


@seeded
@given(batches, st.integers(1, 9), st.sampled_from(SPLITS))
def test_each_row_has_one_owner_and_restore_finds_it(batch, cp, split):
    q_lens, prefix_lens = [q for q, _ in batch], [prefix for _, prefix in batch]
    ranks = plans(q_lens, prefix_lens, cp, split)
    everything = torch.arange(sum(q_lens))
    gathered = torch.cat([plan.shard(everything) for plan in ranks])
    assert gathered.sort().values.equal(everything)
    for plan in ranks:
        assert gathered[plan.restore].equal(everything)
        assert plan.rows_per_rank == tuple(len(other.rows) for other in ranks)


@seeded
@given(batches, st.integers(1, 9), st.sampled_from(SPLITS))
def test_a_piece_ends_where_its_kv_does(batch, cp, split):
    """Kernels align queries to the end of the KV, which must give each row its true position."""
    tokens = [(seq, prefix + i) for seq, (q, prefix) in enumerate(batch) for i in range(q)]
    for plan in plans([q for q, _ in batch], [prefix for _, prefix in batch], cp, split):
        assert len(plan.q_lens) == len(batch) * (2 if split == "zigzag" else 1)
        pieces = zip(*(t.tolist() for t in (plan.seq_ids, plan.q_lens, plan.kv_lens)), strict=True)
        aligned = [(seq, position) for seq, q, kv in pieces for position in range(kv - q, kv)]
        assert aligned == [tokens[row] for row in plan.rows]


@seeded
@given(batches, st.sampled_from(SPLITS))
def test_one_rank_is_the_identity(batch, split):
    plan = plan_prefill([q for q, _ in batch], [prefix for _, prefix in batch], 1, 0, split)
    hidden = torch.randn(sum(q for q, _ in batch), 3)
    assert plan.shard(hidden).equal(hidden)
    assert plan.gather(hidden, None).equal(hidden)


def test_zigzag_evens_out_causal_work():
    assert len({int(plan.rows.sum()) for plan in plans([4096], [0], 8, "zigzag")}) == 1


def test_planning_makes_as_many_calls_for_a_million_tokens_as_for_ten():
    def calls(q_lens):
        seen = []
        previous = sys.getprofile()
        sys.setprofile(lambda *event: seen.append(None))
        plan_prefill(q_lens, q_lens, 8, 3, "zigzag")
        sys.setprofile(previous)
        return len(seen)

    assert calls(torch.full((256,), 4096)) == calls(torch.tensor([10]))


def gather_what_was_sharded(split):
    group = mesh().get_group("cp")
    for q_lens in ([1, 9, 2], [0], [], [1], [145, 0, 3], [5]):
        plan = plan_prefill(q_lens, [7] * len(q_lens), group.size(), group.rank(), split)
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            hidden = torch.arange(sum(q_lens) * 6).view(-1, 2, 3).to(dtype)
            assert plan.gather(plan.shard(hidden), group).equal(hidden)
            moved = hidden.movedim(0, -1)
            assert plan.gather(plan.shard(moved, dim=-1), None, dim=-1).equal(moved)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("cp", [2, 3, 4])
def test_gather_inverts_shard(world, cp, split):
    world(cp).run(gather_what_was_sharded, split)


def gather_over_the_wrong_group():
    plan = plan_prefill([8], [0], 4, dist.get_rank())
    with pytest.raises(ValueError, match=r"of 2 in group, but the plan is for rank \d of 4"):
        plan.gather(torch.zeros(2), mesh(cp=2).get_group("tp"))


def test_a_group_that_is_not_the_plans_is_refused(world):
    world(4).run(gather_over_the_wrong_group)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([3, -1], [0, 0], 2, 0), ValueError, "q_lens holds -1"),
        (([3], [-2], 2, 0), ValueError, "prefix_lens holds -2"),
        (([3], [0, 0], 2, 0), ValueError, "prefix_lens has 2 entries"),
        (([3.5], [0], 2, 0), TypeError, "q_lens holds torch.float32"),
        (([[3]], [0], 2, 0), ValueError, "q_lens has shape"),
        ((None, [0], 2, 0), TypeError, "q_lens is not a list"),
        (([3], [0], 0, 0), ValueError, "cp_size is 0"),
        (([3], [0], 10**12, 0), ValueError, "cp_size is 1000000000000, expected at most 65536"),
        (([2**62] * 4, [0] * 4, 2, 0), ValueError, "q_lens holds 4611686018427387904"),
        (([2**27] * 2, [0] * 2, 2, 0), ValueError, "q_lens adds up to 268435456"),
        (([10**30], [0], 2, 0), TypeError, "q_lens is not a list"),
        (([3], [2**63 - 1], 2, 0), ValueError, "prefix_lens holds 9223372036854775807"),
        ((range(10**12), [0], 2, 0), ValueError, "q_lens has 1000000000000 entries"),
        (([1] * 999, [0] * 999, 2**16, 0), ValueError, "999 entries, expected at most 256"),
        (([3], [0], 2.0, 0), TypeError, "cp_size is float"),
        (([3], [0], 2, 2), ValueError, "cp_rank is 2"),
        (([3], [0], 2, -1), ValueError, "cp_rank is -1"),
        (([3], [0], 2, 0, "ring"), ValueError, "split is 'ring'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        plan_prefill(*arguments)


def test_wrong_row_counts():
    plan = plan_prefill([5], [0], 2, 0)
    with pytest.raises(ValueError, match=r"hidden has shape \(6, 2\), expected 5 rows"):
        plan.shard(torch.zeros(6, 2))
    with pytest.raises(ValueError, match=r"local has shape \(5, 2\), expected 3 rows"):
        plan.gather(torch.zeros(5, 2), None)


def test_works_without_transformers():
    program = """
import sys
sys.modules["transformers"] = None
from prefillkit.distributed import *
assert plan_prefill([4], [0], 2, 1).rows.tolist() == [2, 3]
assert supported_models()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
