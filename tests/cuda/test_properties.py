"""What must hold whatever the values are."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gpu.graphs import arguments_of, results_of
from prefillkit import ops
from prefillkit.ops.conv1d_qkv import native
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.gating.case import BF16, FP16, FP32
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.sparse_attention.cases import Attention
from tests.cuda.support import assert_passes, kernels_run, with_context

few_examples = settings(max_examples=25)
lengths = st.lists(st.integers(0, 70), min_size=1, max_size=5).map(tuple)
dtypes = st.sampled_from([BF16, FP16, FP32])
widths = st.integers(1, 40) | st.integers(1, 40).map(lambda n: 8 * n) | st.just(1160)
garbage = st.one_of(
    st.integers(-3, 12),
    st.integers(0, 100),
    st.sampled_from([700, 2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1, -(2**63)]),
)
INDEX_ARGUMENTS = (
    *("cu_seqlens", "cache_indices", "state_indices", "num_accepted_tokens"),
    *("window", "indices", "entry_range"),
)
VERIFY = Conv((4, 2, 3), columns=6, history="first", accepted=(1, 2, 3), states="all")
WITH_INDICES = {
    "convolve": Conv((20, 1, 40)),
    "convolve-verify": VERIFY,
    "convolve_any": replace(VERIFY, dtype=FP32),
    "scan": Delta((20, 1, 40), heads=1, value_size=16, states="pool"),
    "link": Delta((700, 700), heads=1, value_size=8, states="pool"),
    "update": Delta((2, 1), heads=1, states="update", slots=((0, 1), (2, 3)), accepted=(1, 2)),
    "attend16": Attention(2, entries=12, chosen=9, hides=True),
    "merge": Attention(1, selector="range", entries=240, hides=True),
}


@pytest.mark.parametrize("kernel", WITH_INDICES)
@few_examples
@given(data=st.data())
def test_kernels_stay_in_bounds_whatever_the_indices_hold(build, kernel, data):
    options = arguments_of(WITH_INDICES[kernel])
    for name in INDEX_ARGUMENTS:
        if options.get(name) is not None and data.draw(st.booleans()):
            size = options[name].numel()
            values = data.draw(st.lists(garbage, min_size=size, max_size=size))
            options[name] = torch.tensor(values).view(options[name].shape)
    gpu = with_context(EmulatedGpu(build, H100, Mode.BOUNDS_ONLY), trusts_indices=1)
    with route_cpu_tensors(gpu, as_device=True):
        results_of(WITH_INDICES[kernel], options)
    assert kernel.split("-")[0] in kernels_run(gpu)


@few_examples
@given(lengths, st.integers(0, 40), st.integers(2, 4), st.sampled_from(["dense", "transposed"]))
def test_any_ragged_convolution(build, lengths, unused_rows, width, layout):
    spec = Conv(lengths, width=width, unused_rows=unused_rows, pool_layout=layout, bias=True)
    assert_passes(spec, EmulatedGpu(build, H100))


@few_examples
@given(lengths, st.integers(0, 40), st.sampled_from(["initial", "pool", "update"]), st.booleans())
def test_any_ragged_delta_rule(build, lengths, unused_rows, states, v_first):
    spec = Delta(lengths, heads=1, unused_rows=unused_rows, states=states, v_first=v_first)
    assert_passes(spec, EmulatedGpu(build, H100))


@settings(max_examples=60)
@given(st.integers(1, 37), widths, dtypes, dtypes, st.booleans(), st.booleans(), st.booleans())
def test_any_norm(build, rows, width, dtype, weight_dtype, normalises, gates, sliced):
    layout = "sliced" if sliced else "dense"
    spec = Norm((rows, width), dtype, normalises, gates, weight_dtype, layout=layout)
    assert_passes(spec, EmulatedGpu(build, H100))


@pytest.mark.parametrize("width", [128, 1032])
def test_a_norms_unaligned_weight_gives_the_same_bits(gpu, width):
    x, weight, gate = Norm((3, width)).draw()
    shifted = torch.cat([weight[:1], weight])[1:]
    with route_cpu_tensors(gpu):
        assert torch.equal(*(gated_norm(x, w, gate, 1e-6, 1.0) for w in (weight, shifted)))


@pytest.mark.parametrize("lengths", [(37, 45), (810, 750)], ids=["whole", "split"])
def test_a_neighbour_of_nans_changes_nothing(gpu, lengths):
    spec = Delta(lengths, heads=1, value_size=16)
    tokens, (states, options) = spec.draw_tokens(), spec.draw_states()
    with route_cpu_tensors(gpu):
        out, final = spec.call(ops, tokens, states, options)
        for tensor in tokens:
            tensor[:, lengths[0] :] = torch.nan
        spoiled_out, spoiled_final = spec.call(ops, tokens, states, options)
    assert torch.equal(spoiled_out[:, : lengths[0]], out[:, : lengths[0]])
    assert torch.equal(spoiled_final[0], final[0])


def test_an_infinity_reaches_no_further_than_the_kernel_is_wide(gpu):
    x, weight = torch.randn(40, 128).bfloat16(), torch.ones(128, 2).bfloat16()
    x[14] = torch.inf
    with route_cpu_tensors(gpu):
        _, _, v = ops.causal_conv1d_qkv(x, weight, q_dim=0, k_dim=0, v_dim=128)
    assert (~v.isfinite()).flatten(1).any(1).nonzero().flatten().tolist() == [14, 15]


def test_the_cache_keeps_every_bit(gpu):
    bits = torch.arange(2**16).to(torch.int16).view(2, 2**15)
    x, cache = bits.view(torch.bfloat16), torch.zeros(1, 2**15, 2, dtype=torch.bfloat16)
    sizes = {"q_dim": 0, "k_dim": 0, "v_dim": 2**15}
    with route_cpu_tensors(gpu):
        ops.causal_conv1d_qkv(
            x, x.new_ones(2**15, 3), **sizes, conv_states=cache, has_initial_state=False
        )
    assert torch.equal(cache[0].view(torch.int16), bits.T)


@pytest.mark.parametrize("channels", [256, 100])
@pytest.mark.parametrize("activation", [False, True])
def test_the_plain_convolution(gpu, channels, activation):
    x, weight = torch.randn(1, 50, channels).bfloat16(), torch.randn(channels, 4).bfloat16()
    with route_cpu_tensors(gpu):
        out = native.conv1d_qkv(x, weight, 0, 0, 1, activation, None, None, x.dtype, None)
    exact = torch.conv1d(x.mT.double(), weight[:, None].double(), padding=3, groups=channels)
    exact = exact[..., :50].mT
    exact = torch.nn.functional.silu(exact) if activation else exact
    torch.testing.assert_close(out.view_as(x).double(), exact, rtol=2**-7, atol=1e-5)


def test_quantising_into_unaligned_outputs(gpu):
    x = torch.randn(128, 64).bfloat16()
    out = torch.empty(128 * 64 + 1, dtype=torch.float8_e4m3fn)[1:].view(64, 128)
    with route_cpu_tensors(gpu):
        ops.fused_transpose_split_quant(x, [128], out=([out], [torch.empty(1, 64)]))
    (expected,), _ = ops.reference.fused_transpose_split_quant(x, [128])
    assert torch.equal(out.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("magnitude", [1e5, 1e12, 1e30])
def test_an_fp16_column_that_overflows_is_right_and_leaves_the_others_their_bits(gpu, magnitude):
    spec = Delta((70,), heads=1, value_size=16, dtype=FP16)
    tokens, (states, options) = spec.draw_tokens(), spec.draw_states()
    large, others = states.clone(), torch.arange(16) != 11
    large[..., 11] *= 10 * magnitude
    with route_cpu_tensors(gpu):
        usual, actual = (spec.call(ops, tokens, each, options) for each in (states, large))
    assert all(
        torch.equal(a[..., others], b[..., others]) for a, b in zip(usual, actual, strict=True)
    )
    exact = spec.call(ops.reference, [t.double() for t in tokens], large.double(), options)[1]
    assert (actual[1] - exact).norm() < spec.tolerance * exact.double().norm()


def test_an_fp16_nan_stays_in_its_column(gpu):
    spec = Delta((70,), heads=1, value_size=16, dtype=FP16)
    tokens, (states, options) = spec.draw_tokens(), spec.draw_states()
    tokens[2][0, 3, 0, 5] = torch.nan
    with route_cpu_tensors(gpu):
        _, final = spec.call(ops, tokens, states, options)
    assert (~final.isfinite()).any(2).flatten().nonzero().flatten().tolist() == [5]
