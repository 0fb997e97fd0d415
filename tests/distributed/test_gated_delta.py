"""The split convolution and delta rule, against the float64 reference in one process."""

import functools

import pytest
import torch
import torch.nn.functional as F

from prefillkit import patch
from prefillkit.distributed import (
    cp_causal_conv1d_qkv,
    cp_chunk_gated_delta_rule,
    parallelize,
    plan_prefill,
)
from prefillkit.ops import reference
from tests.distributed.cases import combinations, nightly
from tests.distributed.world import mesh, traffic
from tests.models.qwen3_5.tiny import TRUE_SIZES, build, ids

# In fp32 the first two are long enough for summaries at any CP size. The rest exchange tokens.
BATCHES = [[400], [0, 1400, 3, 67], [1, 9, 2], [0, 70, 3], [1], [0]]
DIMS = {"q_dim": 32, "k_dim": 32, "v_dim": 64, "head_dim": 16}
# The one-process operator's own limits on relative error.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 6e-3}


def plan_for(lengths, split):
    group = mesh().get_group("cp")
    return plan_prefill(lengths, [0] * len(lengths), group.size(), group.rank(), split), group


def bounds(lengths):
    return F.pad(torch.tensor(lengths).cumsum(0), (1, 0))


def rule_inputs(tokens, dtype=torch.float32):
    q, k = F.normalize(torch.randn(2, 1, tokens, 2, 32), dim=-1).to(dtype)
    v = torch.randn(1, tokens, 4, 24).to(dtype)
    # The first heads barely decay, so that a wrong carry shows; the last forgets at once.
    g = -torch.rand(1, tokens, 4) * torch.tensor([0, 0.003, 0.05, 20])
    return q, k, v, g, torch.rand(1, tokens, 4) * torch.tensor([0.1, 1, 1, 1])


def rule_case(lengths, dtype, resumes):
    torch.manual_seed(0)
    inputs = rule_inputs(sum(lengths), dtype)
    return inputs, torch.randn(len(lengths), 4, 32, 24) if resumes else None


@functools.cache
def expected_rule(lengths, dtype, resumes):
    inputs, initial = rule_case(lengths, dtype, resumes)
    return reference.chunk_gated_delta_rule(
        *(x.double() for x in inputs),
        initial_state=initial.double() if resumes else None,
        output_final_state=True,
        cu_seqlens=bounds(lengths),
    )


def split_rule(lengths, split, dtype, resumes):
    (plan, group), (inputs, initial) = plan_for(lengths, split), rule_case(lengths, dtype, resumes)
    local = [plan.shard(x, dim=1) for x in inputs]
    output, final = cp_chunk_gated_delta_rule(*local, plan, group, initial_state=initial)
    assert (output.dtype, final.dtype) == (dtype, torch.float32)
    return plan.gather(output, group, dim=1), final


@combinations(
    cp=[1, 2, 4],
    split=["contiguous", "zigzag"],
    dtype=TOLERANCES,
    resumes=[False, True],
    quick=[
        (1, "zigzag", torch.float32, True),
        (2, "contiguous", torch.float32, False),
        (2, "zigzag", torch.bfloat16, True),
        (4, "zigzag", torch.float32, True),
    ],
)
def test_delta_rule(world, cp, split, dtype, resumes):
    for lengths in map(tuple, BATCHES):
        expected = expected_rule(lengths, dtype, resumes)
        for actual in world(cp).run(split_rule, lengths, split, dtype, resumes):
            for got, wanted, dims in zip(actual, expected, [(1, 3), (2, 3)], strict=True):
                allowed = TOLERANCES[dtype] * wanted.norm(dim=dims)
                assert ((got - wanted).norm(dim=dims) <= allowed).all()


def compare_convolution(split, history):
    torch.manual_seed(0)
    for lengths in BATCHES:
        plan, group = plan_for(lengths, split)
        x, weight, bias = torch.randn(sum(lengths), 128), torch.randn(128, 4), torch.randn(128)
        initial = torch.randn(len(lengths), 128, history) if history else None
        state = initial.clone() if history else torch.zeros(len(lengths), 128, 3)
        *local, final = cp_causal_conv1d_qkv(
            plan.shard(x), weight, plan, group, **DIMS, bias=bias, initial_state=initial
        )
        pool = {"conv_states": state, "has_initial_state": True, "history": "last"}
        expected = reference.causal_conv1d_qkv(
            x, weight, **DIMS, bias=bias, cu_seqlens=bounds(lengths), **pool
        )
        torch.testing.assert_close([plan.gather(part, group) for part in local], list(expected))
        assert final.equal(state)


@combinations(
    cp=[1, 2, 4],
    split=["contiguous", "zigzag"],
    history=[None, 3, 4],
    quick=[(1, "zigzag", 3), (2, "contiguous", None), (4, "contiguous", 3), (4, "zigzag", 4)],
)
def test_convolution(world, cp, split, history):
    world(cp).run(compare_convolution, split, history)


@torch.no_grad()
def sent_for(tokens):
    plan, group = plan_for([tokens], "contiguous")
    x, inputs = torch.randn(len(plan.rows), 128), rule_inputs(len(plan.rows))
    sent = traffic(lambda: cp_causal_conv1d_qkv(x, torch.ones(128, 4), plan, group, **DIMS))
    sent += traffic(lambda: cp_chunk_gated_delta_rule(*inputs, plan, group))
    # A meeting at each call's start and before each exchange, and two at its end.
    exchanges = [call for call in sent if call != ("all_gather", 8)]
    assert len(sent) == 2 * len(exchanges) + 2 * 3
    return exchanges


@pytest.mark.parametrize("tokens", [100, 2000])
def test_traffic_is_three_rows_and_one_summary_a_head(world, tokens):
    rows, transitions, offsets = 3 * 128 * 4, 4 * 32 * 32 * 4, 4 * 32 * 24 * 4
    expected = [("all_gather", sent) for sent in (rows, transitions, offsets)]
    assert world(2).run(sent_for, tokens) == [expected] * 2


def test_a_short_prompt_sends_its_tokens_instead(world):
    keys, values, gates = 5 * 2 * 32 * 4, 5 * 4 * 24 * 4, 5 * 2 * 4 * 4
    assert world(2).run(sent_for, 10)[0][1:] == [("all_gather", n) for n in (keys, values, gates)]


def compare_raw_gates(tokens):
    torch.manual_seed(0)
    plan, group = plan_for([tokens], "contiguous")
    q, k, v, *_ = rule_inputs(tokens)
    a, b = torch.randn(2, 1, tokens, 4).bfloat16()
    per_head = {"A_log": torch.tensor([-7.0, -5, -3, 0]), "dt_bias": torch.randn(4)}
    g = -per_head["A_log"].exp() * F.softplus(a + per_head["dt_bias"])
    expected = reference.chunk_gated_delta_rule(q, k, v, g, 2 * b.float().sigmoid())[0]
    flags = ("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    local = [plan.shard(x, dim=1) for x in (q, k, v, a, b)]
    options = per_head | dict.fromkeys(flags, True)
    output, _ = cp_chunk_gated_delta_rule(*local, plan, group, **options)
    torch.testing.assert_close(output, plan.shard(expected, dim=1))


@pytest.mark.parametrize("tokens", [10, 100])
def test_gates_from_their_projections(world, tokens):
    world(2).run(compare_raw_gates, tokens)


@torch.no_grad()
def peaks(batch, length):
    """The most bytes that a prefill allocates, patched and then split too. The heads are true."""
    sizes = TRUE_SIZES | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 32}
    results = []
    for model in (patch(build(**sizes)), parallelize(patch(build(**sizes)), mesh())):
        # A hook keeps the prompt in one piece. Each model would cut it into chunks of its own size.
        model.model.norm.register_forward_pre_hook(lambda *_: None)
        # The first call makes the thread's workspace, which neither model should be charged for.
        model.bfloat16()(ids(1, 8))
        with torch.profiler.profile(profile_memory=True) as profile:
            model(ids(batch, length), logits_to_keep=1)
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
        results.append(int(changes.cumsum(0).max()))
    return results


@pytest.mark.parametrize(("batch", "length"), [(32, 32), nightly(4, 500), (4, 520)])
def test_a_split_batch_needs_no_more_memory_than_a_whole_one(world, batch, length):
    for whole, split in world(2).run(peaks, batch, length):
        assert split <= whole


def test_rows_and_states_must_fit_the_plan():
    plan = plan_prefill([6, 2], [0, 0], 2, 0)
    with pytest.raises(ValueError, match="q has shape"):
        cp_chunk_gated_delta_rule(*rule_inputs(8), plan, None)
    with pytest.raises(ValueError, match="initial_state has shape"):
        initial = torch.zeros(1, 4, 32, 24)
        cp_chunk_gated_delta_rule(*rule_inputs(4), plan, None, initial_state=initial)
    with pytest.raises(ValueError, match="initial_state has 2 columns, expected at least W - 1"):
        inputs, initial = (torch.zeros(4, 128), torch.zeros(128, 4)), torch.zeros(2, 128, 2)
        cp_causal_conv1d_qkv(*inputs, plan, None, **DIMS, initial_state=initial)
    with pytest.raises(ValueError, match="x has shape"):
        cp_causal_conv1d_qkv(torch.zeros(8, 128), torch.zeros(128, 4), plan, None, **DIMS)
