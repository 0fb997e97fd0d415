"""Random calls on the model route, where every access is checked for bounds and order."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.ascend import EmulatedNpu
from prefillkit import ops
from prefillkit.ops.conv1d_qkv import native
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import RAW_GATES, Delta
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

FLOATS = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
LAYOUTS = st.sampled_from(["dense", "transposed", "unaligned"])


def lengths(longest):
    return st.lists(st.integers(0, longest), min_size=1, max_size=5).map(tuple)


CONVOLUTIONS = st.builds(
    Conv,
    lengths=lengths(6) | lengths(70),
    key_heads=st.integers(0, 16),
    value_heads=st.integers(1, 30),
    width=st.integers(2, 4),
    weight_dtype=FLOATS,
    bias=st.booleans(),
    unused_rows=st.integers(0, 9),
    pool_dtype=FLOATS,
    pool_layout=LAYOUTS,
    columns=st.integers(3, 18),
    history=st.sampled_from(["first", "last"]),
)
SCANS = st.builds(
    Delta,
    lengths=lengths(140),
    heads=st.integers(1, 5),
    beta_dtype=FLOATS,
    l2norm=st.booleans(),
    unused_rows=st.integers(0, 40),
    states=st.sampled_from(["initial", "pool"]),
    state_dtype=FLOATS,
    state_layout=LAYOUTS,
    v_first=st.booleans(),
)
RELAYS = st.builds(
    Delta,
    lengths=st.tuples(st.integers(193, 900), st.integers(1, 70) | st.integers(193, 450)),
    heads=st.integers(1, 3),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    raw=st.sampled_from([(), RAW_GATES]),
    l2norm=st.booleans(),
    states=st.sampled_from(["none", "initial", "pool"]),
    state_dtype=FLOATS,
    state_layout=LAYOUTS,
    v_first=st.booleans(),
)
NORMS = st.builds(
    Norm,
    shape=st.tuples(st.integers(1, 70), st.integers(1, 300) | st.just(128))
    | st.tuples(st.integers(1, 3), st.integers(2000, 7168)),
    normalises=st.booleans(),
    gates=st.booleans(),
    weight_dtype=FLOATS,
    layout=st.sampled_from(["dense", "sliced", "unaligned", "broadcast"]),
)


def assert_passes(spec, blocks):
    trial = spec.named("random").prepare()
    with route_cpu_tensors(EmulatedNpu("model", blocks), as_device=True):
        assert trial(torch.device("cpu")) <= 1


@settings(max_examples=150)
@given(CONVOLUTIONS, st.integers(1, 24))
def test_any_split_of_a_convolution(spec, blocks):
    assert_passes(spec, blocks)


@settings(max_examples=20)
@given(SCANS, st.integers(1, 7))
def test_any_split_of_the_scans(spec, blocks):
    assert_passes(spec, blocks)


def test_relays_beside_whole_scans_in_a_pool():
    """Two relays, a short scan, an empty one, padding, and rows that no sequence has."""
    lengths, slots = (330, 70, 0, 270, 260), (2, 0, 3, 1, -1)
    spec = Delta(lengths, heads=1, states="pool", slots=slots, unused_rows=9, raw=RAW_GATES)
    assert_passes(spec, 5)


@pytest.mark.nightly
@settings(max_examples=40)
@given(RELAYS, st.integers(2, 7) | st.sampled_from([20, 24]))
def test_any_relay(spec, blocks):
    assert_passes(spec, blocks)


@settings(max_examples=40)
@given(NORMS, st.integers(1, 24))
def test_any_split_of_a_norm(spec, blocks):
    assert_passes(spec, blocks)


def test_a_row_too_wide_for_ub_is_refused():
    x, npu = torch.ones(1, 7169, dtype=torch.float16), EmulatedNpu("model")
    with route_cpu_tensors(npu), pytest.raises(ValueError, match="7169 elements, expected at most"):
        gated_norm(x, x[0], None, 1e-6, 0.0)


def test_the_norm_moves_each_byte_once_on_every_core():
    x, npu = torch.empty(2048, 24, 128, dtype=torch.bfloat16), EmulatedNpu("model", 20)
    npu.only_counts = True
    with route_cpu_tensors(npu):
        gated_norm(x, x[0, 0], x, 1e-6, 0.0)
    moved = [core.tensor_bytes for index, core in enumerate(npu.counters()) if index % 3]
    assert 3 * x.nbytes <= sum(moved) <= 3.01 * x.nbytes
    assert max(moved) * len(moved) <= 1.05 * sum(moved)


@pytest.mark.parametrize("route", ["simulator", "model"])
@pytest.mark.parametrize("flags", [0, native.SILU])
@pytest.mark.parametrize("channels", [16, 400, 3600])
def test_plain_convolution(route, flags, channels):
    x, weight = torch.randn(2, 37, channels).half(), torch.randn(channels, 4).half()
    with route_cpu_tensors(EmulatedNpu(route, 3)):
        actual = native.conv1d_qkv(x, weight, 0, 0, 1, flags, None, None, x.dtype, None)
    exact = torch.conv1d(x.double().mT, weight.double()[:, None], padding=3, groups=channels)
    exact = exact[..., :37].mT
    exact = torch.nn.functional.silu(exact) if flags else exact
    torch.testing.assert_close(actual.view_as(x).double(), exact, rtol=2**-10, atol=1e-5)


def test_broadcast_inputs_are_read_in_place():
    tokens = [t[:, :1].expand_as(t) for t in Delta((70,)).draw_tokens()]
    with route_cpu_tensors(EmulatedNpu("model")):
        broadcast, _ = ops.chunk_gated_delta_rule(*tokens)
        dense, _ = ops.chunk_gated_delta_rule(*(t.contiguous() for t in tokens))
    assert torch.equal(broadcast, dense)


def test_results_do_not_depend_on_the_cores_or_on_a_neighbour():
    tokens = Delta((70, 90), heads=3).draw_tokens()
    with route_cpu_tensors(EmulatedNpu("model", 1)):
        alone, _ = ops.chunk_gated_delta_rule(*(t[:, 70:] for t in tokens))
    for tensor in tokens:
        tensor[:, :70] = torch.nan
    for blocks in (1, 4):
        with route_cpu_tensors(EmulatedNpu("model", blocks)):
            together, _ = ops.chunk_gated_delta_rule(*tokens, cu_seqlens=[0, 70, 160])
        assert torch.equal(together[:, 70:], alone)


@pytest.mark.parametrize(
    ("lengths", "heads", "blocks"), [((1070,), 1, 2), ((600,), 1, 24), ((290, 10, 400), 1, 3)]
)
def test_a_relay_gives_the_bits_of_a_whole_scan(lengths, heads, blocks):
    spec = Delta(lengths, heads=heads)
    tokens, (states, options) = spec.draw_tokens(), spec.draw_states()
    results = []
    for npu in (EmulatedNpu("model", 1), EmulatedNpu("model", blocks)):
        with route_cpu_tensors(npu):
            results.append(spec.call(ops, tokens, states, options))
    assert sum(core.work > 0 for core in npu.counters()[::3]) > 1
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("log_decay", [-1e-6, -3e-3])
def test_a_state_that_only_decays_keeps_more_than_its_inputs_precision(dtype, log_decay):
    q, k, v, g, beta = Delta((320,), heads=1, dtype=dtype).draw_tokens()
    before = torch.randn(1, 1, 128, 128)
    with route_cpu_tensors(EmulatedNpu("model")):
        _, after = ops.chunk_gated_delta_rule(
            q, k, v, g.fill_(log_decay), beta.zero_(), None, before, True
        )
    exact = before.double() * math.exp(320 * log_decay)
    assert (after - exact).norm() <= 3e-5 * exact.norm()


def test_a_state_that_outgrows_fp16_on_the_way():
    """Under a key of length 0.1, the state tends to ten times the value."""
    q, k, v, g, beta = Delta((200,), heads=1, dtype=torch.float16).draw_tokens()
    k = (torch.eye(128)[torch.arange(200) % 2] / 10).view_as(k).half()
    tokens = q, k, v.fill_(6e4), g.zero_(), beta.fill_(1)
    exact = ops.reference.chunk_gated_delta_rule(*(t.double() for t in tokens), None, None, True)
    assert exact[1].max() > 4 * 65504
    with route_cpu_tensors(EmulatedNpu("model")):
        actual = ops.chunk_gated_delta_rule(*tokens, None, None, True)
    for result, wanted in zip(actual, exact, strict=True):
        assert (result - wanted).norm() <= 1e-3 * wanted.norm()


def any_indices(count):
    values = st.integers(-3, 90) | st.sampled_from([-(2**63), 2**31, 2**63 - 1])
    return st.lists(values, min_size=count, max_size=count).map(torch.tensor)


@settings(max_examples=30)
@given(any_indices(4), any_indices(6), any_indices(3))
def test_kernels_stay_in_bounds_whatever_trusted_indices_hold(cu_seqlens, slots, accepted):
    class Trusting(EmulatedNpu):
        def launch(self, entry, args, context):
            context.trusts_indices = True
            super().launch(entry, args, context)

    npu = Trusting("model")
    npu.checks_races = False
    slots = torch.where(slots > 20, slots % 4, slots).view(3, 2)
    x, weight, _ = Conv((80,)).draw()
    tokens, states = Delta((80,), heads=1).draw_tokens(), torch.zeros(4, 1, 128, 128)
    shared = {"cu_seqlens": cu_seqlens, "state_v_first": False}
    with route_cpu_tensors(npu, as_device=True):
        ops.causal_conv1d_qkv(
            x,
            weight,
            **Conv().dims,
            cu_seqlens=cu_seqlens,
            conv_states=torch.zeros(4, x.shape[1], 6),
            cache_indices=slots[:, 0],
            read_indices=slots[:, 1],
            has_initial_state=True,
            history="first",
            num_accepted_tokens=accepted,
        )
        ops.chunk_gated_delta_rule(
            *tokens,
            states=states,
            state_indices=slots[:, 0],
            has_initial_state=True,
            read_indices=slots[:, 1],
            **shared,
        )
        ops.gated_delta_rule_update(
            *tokens, states, state_indices=slots, num_accepted_tokens=accepted, **shared
        )
    assert npu.calls == 3


@pytest.mark.parametrize("cu_seqlens", [(0, 300, 0, 300), (290, -(2**63), 2**63 - 1, 3)])
def test_relays_of_sequences_that_overlap_end_and_stay_in_bounds(cu_seqlens):
    npu = EmulatedNpu("model", 24)
    npu.only_counts = True
    with route_cpu_tensors(npu, as_device=True):
        tokens = Delta((300,), heads=1).draw_tokens()
        ops.chunk_gated_delta_rule(*tokens, cu_seqlens=torch.tensor(cu_seqlens))
    assert sum(core.work > 0 for core in npu.counters()[::3]) > 1
