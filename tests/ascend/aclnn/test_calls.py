"""What each phase refuses, with which status and message, and how a call uses its stream."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_uint64, c_void_p
from dataclasses import replace

import pytest
import torch

from ci.emulators.aclnn import caller as calling
from ci.emulators.aclnn.caller import AclnnError, View
from ci.emulators.aclnn.signatures import (
    CONV,
    DELTA,
    PREFILL,
    ConvArguments,
    DeltaArguments,
    PrefillArguments,
)

NULL, INVALID, RUNTIME = 161001, 161002, 361001
FRACTAL_NZ = 29


@pytest.fixture(autouse=True, params=["bfloat16", "float16"])
def half(request, monkeypatch):
    """Each test runs again with the two dtypes swapped. Our bits are ordinary numbers in both."""
    if request.param == "float16":
        codes = calling.DTYPE_CODES
        swapped = {torch.bfloat16: codes[torch.float16], torch.float16: codes[torch.bfloat16]}
        monkeypatch.setattr(calling, "DTYPE_CODES", codes | swapped)
    return request.param


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def conv():
    arrays = [0, 2, 5], [2, 0], [1, 0], []
    tensors = ones(5, 384), ones(4, 384), None, ones(3, 4, 384)
    return ConvArguments(*tensors, *arrays, qDim=128, kDim=128, vDim=128, y=ones(5, 384))


def delta():
    return DeltaArguments(
        *(ones(1, 3, 1, 128) / 16 for _ in "qkv"),
        g=-ones(1, 3, 1, dtype=torch.float32),
        beta=ones(1, 3, 1),
        cuSeqlens=torch.tensor([0, 3], dtype=torch.int32),
        initialState=ones(1, 1, 128, 128),
        hasInitialState=True,
        out=ones(1, 3, 1, 128),
        finalState=ones(1, 128, 128),
    )


def prefill():
    conv_state, ssm = ones(2, 3, 384), ones(2, 1, 128, 128)
    read, write = torch.tensor([[0], [1]], dtype=torch.int32)
    return PrefillArguments(
        *(ones(3, 384), ones(3, 1), ones(3, 1), ones(3, 1, 128), ones(4, 384), conv_state),
        *(ones(1, dtype=torch.float32) for _ in ("aLog", "dtBias")),
        *(index.clone() for index in (read, write, read, write)),
        ssmCache=ssm,
        cuSeqlens=torch.tensor([0, 3], dtype=torch.int32),
        normWeight=ones(128),
        normOutput=ones(3, 1, 128),
        convStateOut=conv_state,
        ssmCacheOut=ssm,
    )


CALLS = {CONV: conv, DELTA: delta, PREFILL: prefill}
TENSORS = [
    (name, field)
    for name, make in CALLS.items()
    for field, value in make()._asdict().items()
    if torch.is_tensor(value)
]
each_operator = pytest.mark.parametrize("name", CALLS)
each_tensor = pytest.mark.parametrize(("name", "field"), TENSORS)


@contextmanager
def refused(npu, status, *texts):
    before = npu.launches
    with pytest.raises(AclnnError) as caught:
        yield
    assert (caught.value.status, npu.launches) == (status, before)
    for text in texts:
        assert text in caught.value.message


def refused_view(npu, name, field, status, text, **changes):
    call = CALLS[name]()
    view = replace(View.of(getattr(call, field)), **changes)
    with refused(npu, status, f"{name}GetWorkspaceSize", f"({field} ", text):
        npu.caller.plan(name, call._replace(**{field: view}))


@each_tensor
def test_a_null_tensor(npu, name, field):
    with refused(npu, NULL, f"Check of {name}GetWorkspaceSize ({field} is null) failed"):
        npu.caller.plan(name, CALLS[name]()._replace(**{field: None}))
    refused_view(npu, name, field, NULL, "has a null address", storage=0)


@each_tensor
def test_a_wrong_dtype_or_format(npu, name, field):
    refused_view(npu, name, field, INVALID, "is aclDataType 11, expected ", dtype=11)
    refused_view(npu, name, field, INVALID, "has aclFormat 29", format=FRACTAL_NZ)


@each_tensor
def test_a_view_that_leaves_its_storage(npu, name, field):
    for offset in (1, -1):
        text = f"from offset {offset}, which leaves its storage"
        refused_view(npu, name, field, INVALID, text, offset=offset)
    refused_view(npu, name, field, INVALID, "past 2^63", offset=2**63 - 1)


@each_tensor
def test_absurd_sizes(npu, name, field):
    refused_view(npu, name, field, INVALID, "at most 4", shape=[1] * 5, strides=[1] * 5)
    refused_view(npu, name, field, INVALID, "negative", shape=[2], strides=[-1])
    refused_view(npu, name, field, INVALID, "negative", shape=[-2], strides=[1])
    refused_view(npu, name, field, INVALID, "past 2^63", shape=[2**32] * 2, strides=[0, 0])
    refused_view(npu, name, field, INVALID, "has ", shape=[], strides=[])


DECODE = {"runMode": 1, "initialStateMode": []}
SHARED = ones(6, 384)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"x": ones(5, 384).float()}, "x is float32, expected bfloat16 or float16"),
        ({"y": ones(5, 384).float()}, "y is float32, expected bfloat16 or float16"),
        ({"x": ones(384, 5).T}, "x has strides [1, 5], expected 1 on its last axis"),
        ({"y": ones(5, 400)[:, :384]}, "y has strides [400, 1], expected it contiguous"),
        ({"y": ones(4, 384)}, "y has 1536 elements, expected the 1920 of x"),
        ({"x": SHARED[1:], "y": SHARED[:5]}, "y is written, so it cannot overlap x"),
        ({"weight": ones(384, 4)}, "weight has shape [384, 4], expected [any, 384]"),
        ({"weight": ones(5, 384)}, "weight must have 2 to 4 taps"),
        ({"bias": ones(383)}, "bias has shape [383], expected [384]"),
        ({"convStates": ones(3, 384, 3)}, "expected [any, any, 384]"),
        ({"convStates": ones(3, 2, 384)}, "convStates has 2 rows, expected at least 3"),
        ({"convStates": ones(3, 384).expand(3, 3, 384)}, "cannot have stride 0 on axis 0"),
        ({"activationMode": 3}, "activationMode is 3"),
        ({"runMode": -1}, "runMode is -1"),
        ({"runMode": 1}, "initialStateMode needs runMode 0"),
        ({"numAcceptedTokens": [1, 1]}, "numAcceptedTokens needs runMode 1"),
        ({"vDim": 256}, "qDim, kDim and vDim are 128, 128 and 256"),
        ({"qDim": -128, "vDim": 384}, "qDim, kDim and vDim are -128"),
        ({"headDim": 64}, "head_dim is 64, expected 128"),
        ({"headDim": 0}, "multiples of head_dim"),
        ({"queryStartLoc": []}, "needs queryStartLoc"),
        ({"queryStartLoc": [1, 2, 5]}, "must rise from 0 to the 5 tokens"),
        ({"queryStartLoc": [0, 2, 4]}, "must rise from 0 to the 5 tokens"),
        ({"queryStartLoc": [0, 6, 5]}, "must rise from 0 to the 5 tokens"),
        ({"x": ones(1, 5, 384)}, "queryStartLoc has 3 entries, expected 2"),
        ({"x": ones(2, 3, 384), "y": ones(6, 384)}, "queryStartLoc[1] is 2, expected 3"),
        ({"cacheIndices": [0]}, "cacheIndices has 1 entries, expected 2"),
        ({"cacheIndices": [0, 3]}, "cacheIndices[1] is 3, expected padSlotId or 0 to 2"),
        ({"cacheIndices": [-2, 1]}, "cacheIndices[0] is -2"),
        ({"cacheIndices": [1, 1]}, "gives slot 1 to two sequences"),
        ({"cacheIndices": [], "convStates": ones(1, 3, 384)}, "convStates has 1 slots"),
        ({"initialStateMode": [1, 2]}, "initialStateMode[1] is 2"),
        ({"initialStateMode": [1, 1, 1]}, "initialStateMode has 3 entries"),
        (DECODE | {"numAcceptedTokens": [3, 1]}, "numAcceptedTokens[0] is 3, expected 0 to 2"),
        (DECODE | {"numAcceptedTokens": [-1, 1]}, "numAcceptedTokens[0] is -1"),
        (DECODE | {"numAcceptedTokens": [1, 1]}, "at least 5 to verify the 3 tokens of sequence 1"),
    ],
)
def test_a_wrong_convolution(npu, changes, text):
    with refused(npu, INVALID, text):
        npu.caller.plan(CONV, conv()._replace(**changes))


STATE = ones(1, 1, 128, 128)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"k": ones(1, 3, 1, 128).half()}, "k must have the dtype of q"),
        ({"out": ones(1, 3, 1, 128).half()}, "out must have the dtype of q"),
        ({"g": ones(1, 3, 1)}, "float16, expected float32"),
        ({"cuSeqlens": torch.zeros(2)}, "cuSeqlens is float32, expected int32 or int64"),
        ({"cuSeqlens": torch.zeros(0).int()}, "cuSeqlens is empty"),
        ({"q": ones(2, 3, 1, 128)}, "q has shape [2, 3, 1, 128], expected [1, any, any, any]"),
        ({"q": ones(1, 3, 2, 128), "k": ones(1, 3, 2, 128)}, "Hv must be a multiple of Hk"),
        ({"v": ones(1, 3, 1, 256)[..., ::2]}, "expected 1 on its last axis"),
        ({"out": ones(1, 3, 1, 256)[..., :128]}, "expected it contiguous"),
        ({"beta": ones(1, 1, 3)}, "beta has shape [1, 1, 3], expected [1, 3, 1]"),
        ({"finalState": ones(2, 128, 128)}, "expected [1, 128, 128]"),
        ({"initialState": ones(2, 1, 128, 128)}, "expected [1, 1, 128, 128]"),
        ({"initialState": STATE, "finalState": STATE}, "cannot overlap initialState"),
    ],
)
def test_a_wrong_delta_rule(npu, changes, text):
    with refused(npu, INVALID, text):
        npu.caller.plan(DELTA, delta()._replace(**changes))


POOL, ROWS = ones(3, 1, 128, 128), ones(4, 1, 128)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"mixedQkv": ones(3, 384).float()}, "mixedQkv is float32, expected bfloat16 or float16"),
        ({"mixedQkv": ones(1, 3, 384)}, "mixedQkv has shape [1, 3, 384], expected [any, any]"),
        ({"mixedQkv": ones(384, 3).T}, "expected 1 on its last axis"),
        (
            {"mixedQkv": ones(3, 512)},
            "mixedQkv has 512 channels, expected 128 for each of the 1 heads",
        ),
        ({"mixedQkv": ones(3, 128)}, "mixedQkv has 128 channels"),
        ({"z": ones(3, 2, 64)}, "z has shape [3, 2, 64], expected [3, any, 128]"),
        ({"z": ones(3, 1, 128).half()}, "z must have the dtype of mixedQkv"),
        ({"z": ones(3, 2, 128)[:, :1]}, "expected it contiguous"),
        ({"normOutput": ones(2, 1, 128)}, "normOutput has shape [2, 1, 128], expected [3, 1, 128]"),
        ({"a": ones(1, 3)}, "a has shape [1, 3], expected [3, 1]"),
        ({"b": ones(3, 2)}, "b has shape [3, 2], expected [3, 1]"),
        ({"aLog": ones(2)}, "aLog has shape [2], expected [1]"),
        ({"dtBias": ones(2)}, "dtBias has shape [2], expected [1]"),
        ({"normWeight": ones(64)}, "normWeight has shape [64], expected [128]"),
        ({"convWeight": ones(384, 4)}, "convWeight has shape [384, 4], expected [any, 384]"),
        ({"convWeight": ones(1, 384)}, "weight must have 2 to 4 taps"),
        ({"convState": ones(2, 2, 384)}, "convState has 2 rows, expected at least 3"),
        ({"convState": ones(2, 384, 3).mT}, "expected each slot contiguous"),
        ({"convStateOut": ones(3, 3, 384)}, "convStateOut has shape [3, 3, 384], expected [2, 3,"),
        ({"ssmCache": ones(2, 2, 128, 128)}, "expected [any, 1, 128, 128]"),
        ({"ssmCacheOut": POOL[:2].float()}, "ssmCacheOut must have the dtype of ssmCache"),
        ({"ssmCacheOut": POOL[:1].expand(2, -1, -1, -1)}, "cannot have stride 0 on axis 0"),
        ({"ssmCache": POOL[:2], "ssmCacheOut": POOL[1:]}, "cannot overlap ssmCache"),
        ({"ssmCache": POOL[:2], "ssmCacheOut": POOL[::2]}, "cannot overlap ssmCache"),
        ({"z": ROWS[:3], "normOutput": ROWS[1:]}, "normOutput is written, so it cannot overlap z"),
        ({"normOutput": ROWS[:3], "normWeight": ROWS[0, 0]}, "cannot overlap normWeight"),
        (
            {"normOutput": POOL[0, 0, :3, None], "ssmCacheOut": POOL[:2]},
            "cannot overlap ssmCacheOut",
        ),
        ({"cuSeqlens": torch.zeros(0).int()}, "cuSeqlens is empty"),
        ({"convStateReadIndices": torch.zeros(2).int()}, "has shape [2], expected [1]"),
        ({"ssmStateWriteIndices": torch.zeros(1)}, "is float32, expected int32 or int64"),
    ],
)
def test_a_wrong_prefill(npu, changes, text):
    with refused(npu, INVALID, text):
        npu.caller.plan(PREFILL, prefill()._replace(**changes))


@each_operator
def test_null_results(npu, name):
    caller, size, executor = npu.caller, c_uint64(), c_void_p(1)
    first_phase = getattr(caller.operators, f"{name}GetWorkspaceSize")
    with ExitStack() as created:
        arguments = [caller.convert(argument, created) for argument in CALLS[name]()]
        with refused(npu, NULL, "executor is null"):
            caller.check(first_phase(*arguments, byref(size), None))
        with refused(npu, NULL, "workspaceSize is null"):
            caller.check(first_phase(*arguments, None, byref(executor)))
    with refused(npu, NULL, f"Check of {name} (executor is null) failed"):
        caller.launch(name, 0, 0, executor.value)


class Planned:
    """A call between its two phases."""

    def __init__(self, npu, name):
        self.caller, self.name, self.arguments = npu.caller, name, CALLS[name]()
        self.size, self.executor = self.caller.plan(name, self.arguments)
        self.workspace = torch.empty(self.size + 8, dtype=torch.uint8)

    def launch(self, **changes):
        given = {"name": self.name, "size": self.size, "executor": self.executor}
        self.caller.launch(**given | {"workspace": self.workspace.data_ptr()} | changes)

    @property
    def ran(self):
        return bool((self.arguments[-1] != 1).any())


@each_operator
def test_a_wrong_workspace_uses_up_the_executor(npu, name):
    short, null, unaligned = calls = [Planned(npu, name) for _ in range(3)]
    with refused(npu, INVALID, f"workspaceSize is {short.size - 1}, expected at least"):
        short.launch(size=short.size - 1)
    with refused(npu, NULL, "workspace is null"):
        null.launch(workspace=0)
    with refused(npu, INVALID, "aligned to 64 bytes"):
        unaligned.launch(workspace=unaligned.workspace.data_ptr() + 8)
    for call in calls:
        with refused(npu, INVALID, "launched already"):
            call.launch()


@each_operator
def test_a_used_executor_does_not_launch_the_next_call(npu, name):
    used = Planned(npu, name)
    used.launch()
    following = Planned(npu, name)
    with refused(npu, INVALID, "executor was launched already"):
        used.launch()
    assert used.ran and not following.ran
    following.launch()
    assert following.ran


def test_an_executor_of_another_operator_or_library(npu):
    call = Planned(npu, CONV)
    with refused(npu, INVALID, f"executor is for {CONV}"):
        call.launch(name=DELTA)
    with refused(npu, INVALID, "is not from prefillkit's"):
        call.launch(executor=call.workspace.data_ptr())
    # CANN's own functions read this much of any executor, and find none of their marks.
    assert ctypes.string_at(call.executor, 16) == bytes(16)
    call.launch()


@each_operator
def test_the_second_phase_on_another_thread(npu, name):
    def launch_on(device, call):
        if device is not None:
            npu.caller.acl.aclrtSetDevice(device)
        call.launch()

    unset, other, same = (Planned(npu, name) for _ in range(3))
    with ThreadPoolExecutor(1) as thread:
        with refused(npu, RUNTIME, "aclrtGetDevice failed with CANN error 107002"):
            thread.submit(launch_on, None, unset).result()
        with refused(npu, INVALID, "executor is for device 0, but this thread's is 1"):
            thread.submit(launch_on, 1, other).result()
        thread.submit(launch_on, 0, same).result()
    assert same.ran


@pytest.mark.parametrize("name", [DELTA, PREFILL])
def test_another_chip(npu, name):
    npu.chip = "Ascend310P3"
    npu.context(torch.device("cpu"))
    with refused(npu, INVALID, "this chip is Ascend310P3"):
        npu.caller.call(name, CALLS[name]())


@pytest.fixture
def stream(npu):
    handle = c_void_p()
    npu.caller.acl.aclrtCreateStream(byref(handle))
    yield handle
    npu.caller.acl.aclrtDestroyStream(handle)


@pytest.mark.parametrize(
    ("name", "launches", "copies"), [(CONV, 1, 1), (DELTA, 1, 0), (PREFILL, 5, 0)]
)
def test_launches_on_the_callers_stream(npu, stream, half, name, launches, copies):
    # In fp16, one more follows the delta rule in case a state has overflowed.
    total = npu.launches + launches + (half == "float16" and name != CONV)
    npu.caller.call(name, CALLS[name](), stream.value)
    npu.library.pk_emulator_last_stream.restype = c_void_p
    assert (npu.launches, npu.library.pk_emulator_last_stream()) == (total, stream.value)
    assert npu.caller.acl.emulator_copies_on(stream) == copies


def test_only_calls_without_int_arrays_are_captured(npu, stream):
    npu.caller.acl.aclmdlRICaptureBegin(stream, 0)
    with refused(npu, INVALID, "the stream is being captured"):
        npu.caller.call(CONV, conv(), stream.value)
    plain = conv()._replace(**DECODE, convStates=ones(5, 3, 384), queryStartLoc=[], cacheIndices=[])
    npu.caller.call(CONV, plain, stream.value)
    npu.caller.call(DELTA, delta(), stream.value)
    npu.caller.call(PREFILL, prefill(), stream.value)


def test_an_empty_sequence_of_the_convolution_may_repeat_a_slot(npu):
    npu.caller.call(CONV, conv()._replace(queryStartLoc=[0, 0, 5], cacheIndices=[1, 1]))
