"""The gated norm's kernels, beyond the shared cases."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.cuda import H100, EmulatedGpu
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.gating.case import BF16, FP16, FP32
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.cuda.support import outcome, with_fault

dtypes = st.sampled_from([BF16, FP16, FP32])
widths = st.integers(1, 40) | st.integers(1, 40).map(lambda n: 8 * n) | st.just(1160)


@settings(max_examples=60)
@given(st.integers(1, 37), widths, dtypes, dtypes, st.booleans(), st.booleans(), st.booleans())
def test_any_shape_and_mode(build, rows, width, dtype, weight_dtype, normalises, gates, sliced):
    layout = "sliced" if sliced else "dense"
    spec = Norm((rows, width), dtype, normalises, gates, weight_dtype, layout=layout)
    result = outcome(spec, EmulatedGpu(build, H100))
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("width", [128, 1032])
def test_an_unaligned_weight_gives_the_same_bits(gpu, width):
    x, weight, gate = Norm((3, width)).draw()
    shifted = torch.cat([weight[:1], weight])[1:]
    with route_cpu_tensors(gpu):
        assert torch.equal(*(gated_norm(x, w, gate, 1e-6, 1.0) for w in (weight, shifted)))


@pytest.mark.parametrize(
    ("kernel", "width", "pattern", "replacement", "symptom"),
    [
        ("norm_wide", 2048, r"bar\.sync\s+0;", "", "race|uninitialised"),
        ("norm_narrow", 128, r"rsqrt\.approx\.f32", "rcp.rn.f32", "times the tolerance"),
    ],
)
def test_a_planted_fault_shows(build, kernel, width, pattern, replacement, symptom):
    ptx = with_fault(build.ptx(90), kernel, lambda text: re.sub(pattern, replacement, text))
    assert re.search(symptom, outcome(Norm((2, width)), EmulatedGpu(build, H100, ptx=ptx)).detail)
