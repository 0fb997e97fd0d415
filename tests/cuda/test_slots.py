"""Slots that only the device can read are checked there, by the kernel that uses them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gpu.graphs import arguments_of, results_of
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.runtime.gating.case import FP32
from prefillkit.ops.runtime.library.abi import Context
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch.indices import check_slots
from tests.cuda.support import with_context

SMALL = {"heads": 1, "key_size": 8, "value_size": 8}
SPECS = {
    "convolve": Conv((9, 5, 0), 0, 1, 8, slots=(0, 1, 2)),
    "convolve_any": Conv((9, 5, 0), 0, 1, 8, dtype=FP32, slots=(0, 1, 2)),
    "prepare": Delta((9, 5, 0), **SMALL, states="pool", slots=(0, 1, 2)),
    "update": Delta((2, 1, 0), **SMALL, states="update", slots=(0, 1, 2)),
    # More entries than blocks.
    "verify": Delta((2,), **SMALL, states="update", slots=((0, 1, 2),)),
}


@pytest.fixture
def gpu(build):
    return EmulatedGpu(build, H100, Mode.BOUNDS_ONLY)


def run(gpu, spec, slots, **options):
    torch.manual_seed(0)
    arguments = arguments_of(spec) | options
    name = "cache_indices" if isinstance(spec, Conv) else "state_indices"
    arguments[name] = torch.tensor(slots).view_as(arguments[name])
    with route_cpu_tensors(gpu, as_device=True):
        return results_of(spec, arguments)


@pytest.mark.parametrize("kernel", SPECS)
@settings(max_examples=30)
@given(
    slots=st.lists(st.integers(-2, 7) | st.just(2**32), min_size=3, max_size=3),
    pad_slot_id=st.sampled_from([-1, 0, 7]),
)
def test_the_device_refuses_the_slots_that_the_host_would(build, kernel, slots, pad_slot_id):
    gpu, spec = EmulatedGpu(build, H100, Mode.BOUNDS_ONLY), SPECS[kernel]
    try:
        check_slots("slots", torch.tensor(slots), 7 if "conv" in kernel else 4, pad_slot_id)
    except ValueError:
        with pytest.raises(RuntimeError, match="assertion: a slot is"):
            run(gpu, spec, slots, pad_slot_id=pad_slot_id)
    else:
        run(gpu, spec, slots, pad_slot_id=pad_slot_id)
        assert len(gpu.launches) == 1 + (kernel == "prepare")


@pytest.mark.parametrize("kernel", SPECS)
@pytest.mark.parametrize(
    ("slots", "fault"), [((0, 1, 9), "out of range"), ((1, 0, 1), "used twice")]
)
def test_the_message_names_the_fault(gpu, kernel, slots, fault):
    with pytest.raises(RuntimeError, match=f"a slot is {fault}"):
        run(gpu, SPECS[kernel], slots)


@pytest.mark.parametrize("first", [0, 127, 128, 298])
def test_a_repeat_is_found_however_far_apart(gpu, first):
    spec = Conv((1,) * 300, 0, 1, 8, batched=True, slots=tuple(range(300)))
    with pytest.raises(RuntimeError, match="used twice"):
        run(gpu, spec, [*range(299), first])


@pytest.mark.parametrize("kernel", SPECS)
@pytest.mark.parametrize(
    "fields", [{"trusts_indices": 1}, {"size": Context.trusts_indices.offset}], ids=["asked", "0.4"]
)
def test_unchecked_a_slot_out_of_range_acts_as_padding(gpu, kernel, fields):
    with_context(gpu, **fields)
    padded, *others = (run(gpu, SPECS[kernel], (slot, 1, 2)) for slot in (-1, 99, -7))
    torch.testing.assert_close(others, [padded] * 2, rtol=0, atol=0, equal_nan=True)
