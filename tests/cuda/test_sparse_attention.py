"""What the sparse attention's kernels promise beyond their tolerances."""

from dataclasses import replace

import pytest
import torch

from ci.emulators.cuda import L4, EmulatedGpu
from prefillkit import ops
from prefillkit.ops.runtime.gating.case import FP16, FP32, placed
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.sparse_attention.cases import Attention
from tests.cuda.support import kernels_run, outcome

SMALL = Attention(3, 5, 24, hides=True)
SPLIT = replace(SMALL, chosen=250)


def attend(gpu, call):
    with route_cpu_tensors(gpu, as_device=True):
        return ops.sparse_attention(**call)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_every_width_of_block_fits_the_least_shared_memory_and_gives_the_same_bits(build):
    call, outputs = Attention(3, 70, 136, hides=True).draw(), []
    for multiprocessors, kernel in ((15, "attend16"), (14, "attend32"), (8, "attend64")):
        gpu = EmulatedGpu(build, replace(L4, multiprocessors=multiprocessors))
        outputs.append(attend(gpu, call))
        assert kernels_run(gpu) == [kernel]
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("spec", [SMALL, SPLIT], ids=["whole", "split"])
def test_nan_in_one_head_shows_there_alone(gpu, spec):
    call = spec.draw()
    call["q"][2, 3, 0] = call["q"][1] = torch.nan
    out = attend(gpu, call)
    assert out.isnan().any(2).nonzero().tolist() == [[2, 3]]
    assert not out[1].any()


def test_index_arguments_may_have_any_dtype_and_strides(gpu):
    call = SMALL.draw()
    others = {
        "window": placed(call["window"].int(), "cpu", "transposed"),
        "indices": placed(call["indices"].long(), "cpu", "transposed"),
        "kv_valid": call["kv_valid"].repeat_interleave(3)[::3],
        "sinks": call["sinks"].repeat_interleave(2)[::2],
    }
    assert torch.equal(attend(gpu, call | others), attend(gpu, call))


def test_an_index_out_of_range_is_skipped(gpu):
    call = SMALL.draw()
    indices = call["indices"].long()
    wrong = torch.tensor([-2, SMALL.entries, 2**32 + 1, -(2**32) + 1, -(2**63)]).repeat(18)
    spoiled = call | {"indices": torch.where(indices < 0, wrong, indices)}
    assert torch.equal(attend(gpu, spoiled), attend(gpu, call))


def test_tiles_of_hidden_rows_cost_little_and_change_nothing(gpu):
    call = SMALL.draw()
    padded = torch.nn.functional.pad(call["indices"], (32, 32), value=-1)
    assert torch.equal(attend(gpu, call), attend(gpu, call | {"indices": padded}))
    plain, with_padding = (launch.instructions for launch in gpu.launches)
    assert with_padding < 1.2 * plain


@pytest.mark.parametrize("step", [0.05, 0.2, -0.2])
@pytest.mark.parametrize("rows", [150, 600], ids=["whole", "split"])
def test_logits_that_keep_rising_or_falling(gpu, step, rows):
    kv = torch.randn(rows, 64)
    kv[:, 0] = torch.arange(rows) * step
    q = torch.eye(1, 64)[None]
    call = {"window": [[0, rows]], "sinks": torch.zeros(1), "scale": 1.0}
    exact = ops.reference.sparse_attention(q.double(), kv.half().double(), **call)[..., 1:]
    out = attend(gpu, call | {"q": q.half(), "kv": kv.half()})[..., 1:]
    assert (out - exact).norm() < 1e-3 * exact.norm()


def test_a_large_sink_does_not_cost_fp16_weights_their_precision(gpu):
    kv = (1000 * torch.randn(40, 64)).half()
    q = (torch.randn(1, 4, 64) / 1000).half()
    call = {"window": [[0, 40]], "sinks": torch.full((4,), 15.0)}
    exact = ops.reference.sparse_attention(q.double(), kv.double(), **call)
    assert (attend(gpu, call | {"q": q, "kv": kv}) - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (replace(SMALL, dtype=FP32), "q and kv are float32, expected bfloat16 or float16"),
        (replace(SMALL, dtype=FP16, size=20), "D = 20, expected one of the multiples of 8"),
    ],
)
def test_a_refusal_says_why(gpu, spec, reason):
    result = outcome(spec, gpu)
    assert (result.status, gpu.launches) == ("refused", [])
    assert reason in result.detail


def test_unaligned_rows_from_c_are_refused(gpu):
    gpu.row_alignment = 1
    result = outcome(replace(SMALL, layout="unaligned"), gpu)
    assert "must start on a multiple of 16" in result.detail


def test_too_many_rows_are_refused(gpu):
    call = SMALL.draw()
    with pytest.raises(ValueError, match=r"over 2\^30"):
        attend(gpu, call | {"entries": call["entries"][:1].expand(2**30 + 1, -1)})
