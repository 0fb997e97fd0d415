"""What causal_attention promises beyond its tolerances."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from prefillkit import ops
from prefillkit.ops.causal_attention.cases import Attention
from prefillkit.ops.runtime.gating.backward_trial import gradients_of
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ops.inputs import causal_call, paged_call
from tests.ops.test_c_abi import Measuring
from tests.ops.test_properties import WILD


def with_gradients(call):
    weights = [torch.ones_like(call["q"]).cumsum(3).sin()]
    return {"out": ops.causal_attention(**call)} | gradients_of(ops.causal_attention, call, weights)


def test_it_is_torchs_attention_under_a_mask():
    q, (k, v) = torch.randn(2, 30, 6, 32), torch.randn(2, 2, 50, 2, 32)
    valid = torch.rand(2, 50) < 0.8
    mask = torch.ones(30, 50).bool().tril(20).triu(20 - 24) & valid[:, None, None]
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    expected = scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)
    for module in (ops, ops.reference):
        actual = module.causal_attention(q, k, v, key_valid=valid, window=25)
        torch.testing.assert_close(actual, expected)


@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 220)), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2), (17, 1)]),
    size=st.sampled_from([16, 32, 48, 112]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    hides=st.booleans(),
    int8=st.booleans(),
    window=st.none() | st.integers(2, 300),
    prefix=st.none() | st.integers(0, 200),
)
def test_any_mix_of_features(targets, lengths, **options):
    queries, past = zip((9, 9), *lengths, strict=True)
    for case in Attention(queries, past, is_packed=True, **options).with_gradients("mixed"):
        trial = case.prepare()
        for target in targets:
            with target.running():
                assert trial(target.device) <= 1


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_chunks_padding_pages_and_a_prefix_change_no_bit(target, dtype, int8):
    attend = partial(ops.causal_attention, int8=int8)
    call = causal_call((500,), (500,), dtype)
    q, k, v = (call[name] for name in "qkv")
    padded = (torch.cat([t[:, :7] * torch.nan, t], 1) for t in (k, v))
    pools = (t.view(25, 20, 2, 32).flip(0) for t in (k, v))
    last = {"cu_seqlens_q": [0, 99], "cu_seqlens_k": [0, 500]}
    with target.running():
        whole, rest = attend(q, k, v), q[:, 401:]
        others = [
            attend(rest, k, v),
            attend(rest, *padded, key_valid=torch.arange(507)[None] >= 7),
            attend(rest, *pools, page_table=[[*range(24, -1, -1)]], **last),
            attend(rest, k[:, 33:], v[:, 33:], prefix_k=k[0, :33], prefix_v=v[0, :33]),
        ]
        first = attend(q[:, :101], k[:, :101], v[:, :101])
    assert torch.equal(first, whole[:, :101])
    assert [torch.equal(other, whole[:, 401:]) for other in others] == [True] * 4


def test_int8_keeps_a_flat_tail_beside_a_sink_and_an_outlier_channel(target):
    """One key takes nearly all of the weight and adds nothing, as in trained models."""
    call = causal_call((64,), (2000,), torch.float32)
    call["q"][..., 0], call["k"][..., 0], call["k"][:, 0, :, 0] = 8, 0, 8
    call["v"][:, 0] = 0
    with target.running():
        out = ops.causal_attention(**call, int8=True)
    exact = ops.reference.causal_attention(**call)
    assert (out - exact).norm() < 0.03 * exact.norm()


def test_a_sequence_gets_the_same_bits_beside_nan(target):
    call = causal_call((70, 1, 0, 33, 1), (70, 2500, 4, 90, 3))
    bounds = {name: call.pop(f"cu_seqlens_{name}").tolist() for name in "qk"}
    for asking, held in zip(*map(pairwise, bounds.values()), strict=True):
        own = {"q": slice(*asking), "out": slice(*asking), "k": slice(*held), "v": slice(*held)}
        spoilt = {name: torch.full_like(t, torch.nan) for name, t in call.items()}
        for name, t in call.items():
            spoilt[name][:, own[name]] = t[:, own[name]]
        with target.running():
            alone = with_gradients({name: t[:, own[name]] for name, t in call.items()})
            packed = with_gradients(spoilt | {f"cu_seqlens_{n}": b for n, b in bounds.items()})
        assert all(torch.equal(packed[name][:, own[name]], t) for name, t in alone.items())


@pytest.mark.parametrize(
    "attention",
    [
        Attention((300,), heads=(4, 1)),
        Attention((300,), window=101, hides=True),
        Attention((1,), (5000,)),
        Attention((40,), (300,), chosen=250),
    ],
    ids=["prefill", "window", "decode", "chosen"],
)
def test_same_bits_at_any_thread_count(target, threads, attention):
    call, found = attention.draw(), []
    for count in (1, 2, 9):
        threads(count)
        with target.running():
            found.append(with_gradients(call))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(("queries", "int8"), [(1, False), (40, False), (40, True)])
def test_nan_in_view_shows(target, queries, int8):
    call = causal_call((queries,), (50,)) | {"int8": int8}
    call["q"][0, 0, 1, 5] = call["k"][0, -1, 1, 0] = torch.nan
    with target.running():
        spoilt = ops.causal_attention(**call)[0].isnan().any(2).nonzero().tolist()
    assert spoilt == [[0, 1], *([queries - 1, head] for head in (3, 4, 5))]


@given(values=st.lists(WILD, min_size=14, max_size=14))
def test_unchecked_indices_stay_in_bounds(target, values):
    """As a C caller may pass them. The sanitizer session sees stray accesses."""
    bounds, plain = {"cu_seqlens_q": values[:3], "cu_seqlens_k": values[3:6]}, causal_call()
    chosen = {name: plain[name] for name in "qkv"} | {"indices": torch.tensor([[values] * 43])}
    with route_cpu_tensors(target.backend, as_device=True):
        ops.causal_attention(**paged_call() | bounds | {"page_table": [values[6:10], values[10:]]})
        with_gradients(plain | bounds)
        assert all(t.isfinite().all() for t in with_gradients(chosen).values())


def test_scratch_does_not_grow_with_the_square(target, threads):
    threads(1)
    backend = Measuring(target.backend.isa, target.backend.path)
    q = torch.zeros(256, dtype=torch.bfloat16).expand(1, 2**17, 1, 256).requires_grad_()
    with route_cpu_tensors(backend):
        out = ops.causal_attention(q, q, q)
        assert 0 < backend.bytes < 2 * 2**20
        out.backward(out.detach())
    assert 4 * q.nbytes < backend.bytes < 4.1 * q.nbytes
