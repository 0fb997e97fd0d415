"""Gradients across ranks, against autograd on the plain formulas in float64, in one process."""

import functools
import time
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from prefillkit.distributed import (
    cp_causal_conv1d_qkv,
    cp_chunk_gated_delta_rule,
    init_mesh,
    plan_prefill,
    split_rule,
)
from prefillkit.ops import reference
from prefillkit.ops.gated_delta.gradient_cases import recurrence
from prefillkit.ops.runtime.gating.backward_trial import TOLERANCE
from tests.distributed.cases import combinations
from tests.distributed.test_gated_delta import DIMS, bounds, plan_for

# Pieces that are long, shorter than the filter and empty, and ranks without any row.
BATCHES = [(0, 45, 3, 18), (2,), (1, 1)]
#: Inputs and results with a row for each token. All ranks have the whole of the others.
PER_TOKEN = {"x", "q", "k", "v", "g", "beta", "out"}
RAW = (
    "use_qk_l2norm_in_kernel",
    "use_gate_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


def exact_convolution(lengths, x, weight, bias=None, history=None):
    columns = weight.shape[1] - 1
    history = x.new_zeros(len(lengths), x.shape[1], columns) if history is None else history
    given = {"bias": bias, "cu_seqlens": bounds(lengths), "initial_states": history[..., -columns:]}
    q, k, v = reference.causal_conv1d_qkv(x, weight, **DIMS, **given)
    joined = (torch.cat([h, rows.T], 1) for h, rows in zip(history, x.split(lengths), strict=True))
    ends = torch.stack([inputs[:, -history.shape[2] :] for inputs in joined])
    return {"q": q, "k": k, "v": v, "history": ends}


def run_rule(rule, q, k, v, g, beta, state=None, **gates):
    tokens, flags = (x[None] for x in (q, k, v, g, beta)), dict.fromkeys(RAW, bool(gates))
    out, state = rule(*tokens, initial_state=state, **gates, **flags)
    return {"out": out[0], "state": state}


def exact_rule(lengths, *args, **kwargs):
    return run_rule(functools.partial(recurrence, cu_seqlens=bounds(lengths)), *args, **kwargs)


def split_delta_rule(place, *args, **kwargs):
    rule = functools.partial(cp_chunk_gated_delta_rule, plan=place[0], group=place[1])
    return run_rule(rule, *args, **kwargs)


def split_convolution(place, x, weight, bias=None, history=None):
    results = cp_causal_conv1d_qkv(x, weight, *place, **DIMS, bias=bias, initial_state=history)
    return dict(zip(("q", "k", "v", "history"), results, strict=True))


def two_chunks(convolve, rule, place, x, weight, history, g, beta, state):
    """The second chunk starts from the first's final states."""
    for chunk in (x, x.flip(1)):
        *qkv, history = convolve(place, chunk, weight, history=history).values()
        out, state = rule(place, *qkv, g, beta, state).values()
    return {"out": out, "state": state}


def checkpointed(place, **inputs):
    layer = functools.partial(two_chunks, split_convolution, split_delta_rule, place)
    return checkpoint(layer, **inputs, use_reentrant=False)


#: The exact function, the split one, and their inputs.
OPERATORS = {
    "convolution": (exact_convolution, split_convolution, "x weight bias history"),
    "bare convolution": (exact_convolution, split_convolution, "x weight"),
    "rule": (exact_rule, split_delta_rule, "q k v g beta state A_log dt_bias"),
    "bare rule": (exact_rule, split_delta_rule, "q k v g beta"),
    "layer": (
        functools.partial(two_chunks, exact_convolution, exact_rule),
        checkpointed,
        "x weight history g beta state",
    ),
}


@dataclass(frozen=True)
class Case:
    operator: str
    lengths: tuple[int, ...] = BATCHES[0]
    split: str = "zigzag"
    dtype: torch.dtype = torch.float32
    by_summaries: bool = True
    #: For each rank, the inputs that require grad and the results in its loss. None is all.
    needs: tuple[str, ...] | None = None
    uses: tuple[str, ...] | None = None

    def inputs(self):
        torch.manual_seed(0)
        tokens, sequences, dtype = sum(self.lengths), len(self.lengths), self.dtype
        value_size = 16 if self.operator == "layer" else 8
        q, k = F.normalize(torch.randn(2, tokens, 2, 16), dim=-1).to(dtype)
        everything = {
            "x": torch.randn(tokens, 128).to(dtype),
            "weight": torch.randn(128, 2 if self.operator == "bare convolution" else 4).to(dtype),
            "bias": torch.randn(128).to(dtype),
            "history": torch.randn(sequences, 128, 4).to(dtype),
            "q": q,
            "k": k,
            "v": torch.randn(tokens, 4, value_size).to(dtype),
            # The first heads barely decay, so that a wrong carry shows.
            "g": -torch.rand(tokens, 4) * torch.tensor([0, 0.003, 0.05, 2]),
            "beta": torch.rand(tokens, 4),
            "state": torch.randn(sequences, 4, 16, value_size),
            "A_log": torch.tensor([-7.0, -5, -3, 0]),
            "dt_bias": torch.randn(4),
        }
        return {name: everything[name] for name in OPERATORS[self.operator][2].split()}

    def loss(self, results, rank):
        """A rank's own: it has other weights for a shared result than the other ranks have."""
        torch.manual_seed(rank)
        weighed = {
            name: (result * torch.randn(result.shape).to(self.dtype)).double().sum()
            for name, result in results.items()
        }
        if used := [loss for name, loss in weighed.items() if is_listed(name, self.uses, rank)]:
            return sum(used)
        return next(iter(results.values()))[:0].sum()


def is_listed(name, by_rank, rank):
    return by_rank is None or name in by_rank[rank].split()


def own_rows(tensors, plan):
    return {name: plan.shard(x) if name in PER_TOKEN else x for name, x in tensors.items()}


def exchanging(summaries):
    return mock.patch.object(split_rule.SplitRule, "_exchanges_summaries", lambda *_: summaries)


def gradients_on_rank(case):
    plan, group = plan_for(case.lengths, case.split)
    inputs = own_rows(case.inputs(), plan)
    for name, tensor in inputs.items():
        tensor.requires_grad_(is_listed(name, case.needs, plan.cp_rank))
    with exchanging(case.by_summaries), mock.patch.object(split_rule, "_TILE_ROWS", 7):
        results = OPERATORS[case.operator][1]((plan, group), **inputs)
        case.loss(results, plan.cp_rank).backward()
    return {name: tensor.grad for name, tensor in inputs.items() if tensor.requires_grad}


def check(ranks, case):
    by_rank = ranks.run(gradients_on_rank, case)
    zeros = [0] * len(case.lengths)
    plans = [
        plan_prefill(case.lengths, zeros, ranks.size, r, case.split) for r in range(ranks.size)
    ]
    inputs = {name: x.double().requires_grad_() for name, x in case.inputs().items()}
    results = OPERATORS[case.operator][0](case.lengths, **inputs)
    loss = sum(case.loss(own_rows(results, plan), plan.cp_rank) for plan in plans)
    found = torch.autograd.grad(loss, [*inputs.values()], materialize_grads=True)
    expected = dict(zip(inputs, found, strict=True))
    assert any(by_rank)
    for name in set().union(*by_rank):
        if name in PER_TOKEN:
            holders = [plan for plan in plans if name in by_rank[plan.cp_rank]]
            actual = torch.cat([by_rank[plan.cp_rank][name] for plan in holders])
            wanted = torch.cat([plan.shard(expected[name]) for plan in holders])
        else:
            actual, wanted = sum(shares[name].double() for shares in by_rank), expected[name]
        # The floor is for a gradient that is exactly zero, as that of a sequence's first decay is.
        allowed = TOLERANCE[case.dtype] * max(wanted.norm(), 1e-2)
        assert (actual - wanted).norm() <= allowed, f"{name} in {case}"


def variants(operator, **options):
    exchanges = [True] if "convolution" in operator else [True, False]
    return [Case(operator, by_summaries=each, **options) for each in exchanges]


@combinations(
    cp=[1, 2, 3, 4],
    split=["contiguous", "zigzag"],
    operator=["convolution", "bare convolution", "rule", "bare rule"],
    quick=[
        (1, "zigzag", "convolution"),
        (1, "contiguous", "rule"),
        (2, "contiguous", "bare convolution"),
        (2, "contiguous", "bare rule"),
        (3, "zigzag", "rule"),
        (4, "zigzag", "convolution"),
    ],
)
def test_every_input(world, cp, split, operator):
    for lengths in BATCHES:
        for case in variants(operator, lengths=lengths, split=split):
            check(world(cp), case)


@pytest.mark.parametrize("operator", ["convolution", "rule"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits(world, dtype, operator):
    for case in variants(operator, dtype=dtype):
        check(world(2), case)


def test_chunks_chain_through_their_states_under_checkpointing(world):
    for case in variants("layer"):
        check(world(3), case)


@pytest.mark.parametrize(
    ("operator", "needs", "uses"),
    [
        ("convolution", None, ("", "history", "k")),
        ("convolution", ("x", "", ""), ("", "", "v history")),
        ("convolution", ("weight",) * 3, ("history", "", "q")),
        ("convolution", ("history",) * 3, None),
        ("rule", None, ("", "state", "out")),
        ("rule", ("v", "", "g"), ("", "", "out")),
        ("rule", ("A_log",) * 3, ("state", "", "")),
        ("rule", ("state",) * 3, ("", "out", "")),
        ("layer", ("x", "", ""), ("", "", "out")),
    ],
    ids=str,
)
def test_ranks_may_need_other_inputs_and_use_other_results(world, operator, needs, uses):
    for lengths in BATCHES[:2]:
        options = {"lengths": lengths, "split": "contiguous", "needs": needs, "uses": uses}
        for case in variants(operator, **options):
            check(world(3), case)


def saved_and_held_bytes(case):
    plan, group = plan_for(case.lengths, case.split)
    inputs = {name: x.requires_grad_() for name, x in own_rows(case.inputs(), plan).items()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), exchanging(case.by_summaries):
        results = OPERATORS[case.operator][1]((plan, group), **inputs)
    return sum(saved.values()), sum(x.nbytes for x in (*inputs.values(), *results.values()))


@pytest.mark.parametrize("operator", ["convolution", "rule"])
def test_saved_memory_follows_a_ranks_own_tokens(world, operator):
    def saved(cp, own_tokens):
        cases = variants(operator, lengths=(cp * own_tokens,) * 2)
        sizes = [world(cp).run(saved_and_held_bytes, case)[1] for case in cases]
        assert all(0 < saved < 2 * held for saved, held in sizes)
        return torch.tensor(sizes)[:, 0]

    assert saved(4, 40).equal(saved(2, 40))
    assert (saved(2, 400) <= 10 * saved(2, 40)).all()


def extreme_gradients(decay, rate):
    plan, group = plan_for(BATCHES[0], "zigzag")
    inputs = own_rows(Case("bare rule").inputs(), plan)
    inputs["k"][:] = 0.25
    inputs["g"][:], inputs["beta"][:] = decay, rate
    leaves = [x.requires_grad_() for x in inputs.values()]
    with exchanging(True):
        loss = sum(x.sum() for x in split_delta_rule((plan, group), *leaves).values())
    return all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, leaves))


@pytest.mark.parametrize(("decay", "rate"), [(-316, 1), (0, 0), (0, 2)])
def test_identical_keys_and_extreme_gates_give_finite_gradients(world, decay, rate):
    assert all(world(2).run(extreme_gradients, decay, rate))


def gathered_gradient():
    plan, group = plan_for([5, 1], "zigzag")
    local = torch.zeros(len(plan.rows), 2, requires_grad=True)
    weights = torch.arange(12.0).view(6, 2)
    (plan.gather(local, group) * weights * (1 + plan.cp_rank)).sum().backward()
    assert local.grad.equal(plan.shard(weights) * (1 + 2 + 3))


def test_a_gather_sums_the_ranks_gradients(world):
    world(3).run(gathered_gradient)


def edges():
    for operator in ("convolution", "rule"):
        function, place = OPERATORS[operator][1], plan_for([4], "contiguous")
        inputs = own_rows(Case(operator, (4,)).inputs(), place[0])
        assert not any(x.requires_grad for x in function(place, **inputs).values())
        first = next(iter(inputs.values())).requires_grad_()
        loss = sum(x.sum() for x in function(place, **inputs).values())
        with pytest.raises((RuntimeError, ValueError), match="second derivative"):
            torch.autograd.grad(loss, first, create_graph=True)

        for lengths in ((0,), ()):
            inputs = {n: x.requires_grad_() for n, x in Case(operator, lengths).inputs().items()}
            results = function(plan_for(lengths, "zigzag"), **inputs)
            sum(x.sum() for x in results.values()).backward()
            assert not inputs["dt_bias" if operator == "rule" else "weight"].grad.any()


def test_no_gradient_a_second_one_and_no_tokens(world):
    world(2).run(edges)


def leave_out_a_backward_pass():
    plan, group = plan_for([4], "contiguous")[0], init_mesh(cp_size=2, timeout=2).get_group("cp")
    inputs = own_rows(Case("bare rule", (4,)).inputs(), plan)
    out = split_delta_rule((plan, group), **inputs | {"v": inputs["v"].requires_grad_()})["out"]
    start = time.monotonic()
    if plan.cp_rank:
        with pytest.raises(RuntimeError, match="did not answer within init_mesh's timeout"):
            out.sum().backward()
    dist.barrier()
    return time.monotonic() - start


@pytest.mark.nightly
def test_a_rank_that_leaves_out_the_backward_pass_ends_the_others_wait_in_an_error(world):
    assert world(2).run(leave_out_a_backward_pass)[1] >= 2
