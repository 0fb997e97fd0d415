"""What sparse_attention and index_topk promise beyond their tolerances."""

import pytest
import torch

from prefillkit import ops
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ops.inputs import attention_call, topk_call

PER_QUERY = ("q", "window", "indices", "weights", "key_range")
OPERATORS = [(ops.sparse_attention, attention_call), (ops.index_topk, topk_call)]


def test_attention_is_a_masked_softmax_with_one_more_key():
    call = attention_call(dtype=torch.float32)
    rows = torch.cat([call["kv"], call["entries"]]).double()
    counts = torch.zeros(6, len(rows) + 1).double()
    for t, (start, end) in enumerate(call["window"].tolist()):
        chosen = call["indices"][t]
        counts[t, start:end] = counts[t, -1] = 1
        counts[t, 8:-1] = chosen[chosen >= 0].bincount(minlength=200)
    sinks = call["sinks"][:, None].expand(6, -1, 1)
    logits = torch.cat([call["q"].double() @ rows.T / 40**0.5, sinks], dim=2)
    expected = (logits + counts.log()[:, None]).softmax(2)[..., :-1] @ rows
    for module in (ops, ops.reference):
        torch.testing.assert_close(module.sparse_attention(**call), expected.float())


def test_empty_lists():
    call = attention_call(2) | {"window": [[0, 0]] * 2, "indices": [[], []], "kv_valid": []}
    assert not ops.sparse_attention(**call | {"kv": call["kv"][:0]}).any()
    assert ops.index_topk(**topk_call(0) | {"key_range": []}).shape == (0, 20)


def test_a_choice_by_hand(target):
    keys = torch.tensor([9.0, 1, -5, 3, 3, 0, 3, 9])[:, None]
    q, weights = torch.ones(4, 1, 1), torch.tensor([[1.0], [-1], [1], [1]])
    with target.running():
        chosen = ops.index_topk(q, keys, weights, [[1, 7], [1, 7], [4, 5], [8, 8]], 2)
    assert chosen.tolist() == [[3, 4], [2, 5], [4, -1], [-1, -1]]


@pytest.mark.parametrize(("operator", "make"), OPERATORS)
def test_a_query_gets_the_same_bits_alone_and_on_any_threads(target, threads, operator, make):
    call = make(19, torch.float32)
    with target.running():
        threads(1)
        together = operator(**call)
        threads(3)
        assert torch.equal(operator(**call), together)
        for t in (0, 7, 18):
            alone = call | {name: call[name][t : t + 1] for name in PER_QUERY if name in call}
            assert torch.equal(operator(**alone)[0], together[t])


def test_equal_keys_tie_wherever_they_lie(target):
    call = topk_call(dtype=torch.float32)
    call |= {"keys": call["keys"][:1].repeat(3000, 1), "key_range": [[t, 2990] for t in range(6)]}
    with target.running():
        assert torch.equal(ops.index_topk(**call), torch.arange(20) + torch.arange(6)[:, None])


def test_nan_in_view_shows_in_attention_and_keeps_the_choice_in_range(target):
    attention, topk = attention_call(), topk_call() | {"key_range": [[100, 900]] * 6}
    attention["q"][2, 5, 0] = topk["keys"][::3] = topk["weights"][1] = torch.nan
    with target.running():
        out, chosen = ops.sparse_attention(**attention), ops.index_topk(**topk)
    assert out.isnan().any(2).nonzero().tolist() == [[2, 5]]
    assert (chosen.diff() > 0).all() and chosen.min() >= 100 and chosen.max() < 900


@pytest.mark.parametrize(("operator", "make"), OPERATORS)
def test_unchecked_indices_stay_in_bounds(target, operator, make):
    call = make()
    for name in call.keys() & {"window", "indices", "key_range"}:
        call[name] = torch.randint(-4, 5, call[name].shape) * 2**40 + call[name]
    with route_cpu_tensors(target.backend, as_device=True):
        assert operator(**call).isfinite().all()
