"""The gate's cases through the ACLNN operators, and the convolution's other modes."""

import zlib
from ctypes import byref, c_void_p
from dataclasses import replace

import pytest
import torch

from ci.emulators.aclnn.signatures import CONV, DELTA, ConvArguments, DeltaArguments
from ci.gates.accuracy import judge
from ci.gates.cases import all_cases
from ci.gates.targets import Target
from prefillkit import ops
from prefillkit.ops.conv1d_qkv.cases import Conv, _share_of_tolerance
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.runtime.gating.case import BF16, DTYPE_NAMES, FP16, require_same

SERVED = [case for case in all_cases() if case.is_for("ascend")]
MATRIX = [case for case in SERVED if case.name.startswith(("conv/matrix/", "conv/large/"))]
#: xllm-ops' signature cannot say these, or its checks refuse them.
NOT_IN_ACLNN = {
    "conv/no-cache",
    "conv/unused-rows",
    "conv/padding-slot-0",
    "conv/history-last",
    "conv/history-last-wide",
    "conv/verify-mixed",
    # Its output fits fp16 only once it is scaled.
    "chunk/fp16-state-beyond-range",
}
HALVES = BF16, FP16
TWIN = "/in-fp16"
SAMPLE = {
    "conv/matrix/27B-tp16-bf16-ragged-mixed-normal",
    "conv/matrix/9B-tp16-fp16-one-fresh-wide",
    "conv/matrix/0.8B-tp16-fp16-ragged-mixed-small",
    "conv/x-sliced",
    "conv/empty-sequences",
    "conv/no-tokens",
    "conv/batched",
    "conv/decode",
    "conv/padding",
    "conv/verify",
    "chunk/as-xllm",
}
each_dtype = pytest.mark.parametrize("dtype", HALVES, ids=DTYPE_NAMES.get)


def spec_of(case):
    return case.build.__self__


def conv_cases():
    served = (case for case in SERVED if case.name.startswith("conv/"))
    return [case for case in served if case.name not in NOT_IN_ACLNN and not spec_of(case).forks]


def delta_cases():
    """MegaChunkGdn has no pool, norm or raw gates."""
    for case in SERVED:
        if case.name.startswith("chunk/") and case.name not in NOT_IN_ACLNN:
            spec = spec_of(case)
            if not (spec.pooled or spec.l2norm or spec.raw):
                yield case
    spec = Delta((3, 70), state_dtype=BF16)
    yield spec.named("as-xllm")
    yield replace(spec, states="none").named("as-xllm-fresh")
    yield replace(spec, lengths=(96, 32, 130), key_heads=4, heads=12).named("27B-tp4")


def in_fp16(spec):
    """With fp16 wherever it has bf16."""
    return replace(spec, **{name: FP16 for name, value in vars(spec).items() if value is BF16})


def with_fp16_twins(cases):
    """Each case, and again in fp16 unless there is such a case or it is about bf16's range."""
    cases = list(cases)
    specs = [spec_of(case) for case in cases]
    for case in cases:
        yield case
        if (twin := in_fp16(spec_of(case))) not in specs and "-fp16-range" not in case.name:
            specs.append(twin)
            yield twin.named(case.name.split("/", 1)[1] + TWIN, large=case.large)


CASES = list(with_fp16_twins([*conv_cases(), *delta_cases()]))


def sampled(cases):
    return [
        pytest.param(
            case,
            id=case.name,
            marks=() if case.name.removesuffix(TWIN) in SAMPLE else pytest.mark.nightly,
        )
        for case in cases
    ]


def test_the_matrix_and_the_sample_are_whole():
    assert len(MATRIX) == 512
    assert {case.name for case in CASES} >= SAMPLE


def assert_passes(case, npu):
    result = judge(case, case.prepare(), Target.emulated("aclnn", npu))
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("case", sampled(CASES))
def test_gate_case(npu, case):
    npu.blocks = (1, 3, 20, 24)[zlib.crc32(case.name.encode()) % 4]
    assert_passes(case, npu)


@each_dtype
def test_a_prompt_that_passes_from_core_to_core(npu, dtype):
    assert_passes(Delta((270,), heads=1, dtype=dtype, state_dtype=dtype).named("relay"), npu)


@each_dtype
def test_a_call_beside_another_stream(npu, dtype):
    npu.held_blocks = 2
    assert_passes(Delta((270,), heads=1, dtype=dtype, state_dtype=dtype).named("relay"), npu)


def test_a_graph_is_replayed_beside_another_stream(npu):
    """Every replay has the capture's arguments, and the workspace as the last one left it."""
    tokens, stream = Delta((270,), heads=1).draw_tokens(), c_void_p()
    out, final = torch.empty_like(tokens[2]), torch.empty(1, 128, 128)
    call = DeltaArguments(*tokens, cuSeqlens=torch.tensor([0, 270]), out=out, finalState=final)
    npu.caller.acl.aclrtCreateStream(byref(stream))
    npu.caller.acl.aclmdlRICaptureBegin(stream, 0)
    size, executor = npu.caller.plan(DELTA, call)
    workspace = torch.zeros(size, dtype=torch.uint8)
    npu.caller.launch(DELTA, workspace.data_ptr(), size, executor, stream.value)
    npu.caller.acl.aclrtDestroyStream(stream)
    expected = out.clone()
    for npu.held_blocks in (1, 0, 2):
        out.fill_(torch.nan)
        npu.replay()
        assert torch.equal(out, expected)


def test_an_fp32_state_beyond_the_range_of_fp16_inputs(npu):
    q, *rest = Delta((70,), heads=1, dtype=FP16).draw_tokens()
    tokens, initial = (q / 64, *rest), 1e5 * torch.randn(1, 1, 128, 128)
    out, final = torch.empty_like(q), torch.empty_like(initial)
    states = {"initialState": initial, "hasInitialState": True, "finalState": final}
    npu.caller.call(
        DELTA, DeltaArguments(*tokens, cuSeqlens=torch.tensor([0, 70]), out=out, **states)
    )
    exact = (t.double() for t in tokens)
    expected = ops.reference.chunk_gated_delta_rule(*exact, 1.0, initial.double(), True)
    for actual, wanted in zip((out, final), expected, strict=True):
        assert (actual - wanted).norm() <= Delta(dtype=FP16).tolerance * wanted.norm()


def expected_in_each_mode(x, weight, pool, options):
    """The parts of y for each activationMode, and the pool afterwards."""

    def reference(weight, **changes):
        updated = pool.clone()
        given = options | {"conv_states": updated} | changes
        return ops.reference.causal_conv1d_qkv(x.double(), weight, **given), updated

    unsplit = {"q_dim": 0, "k_dim": 0, "v_dim": x.shape[-1]}
    bias = options.get("bias")
    (_, _, silu), _ = reference(weight, **unsplit)
    (_, _, negated), _ = reference(-weight, bias=None if bias is None else -bias, **unsplit)
    packed, updated = reference(weight)
    # silu(c) - silu(-c) = c
    return [[silu - negated], [silu], packed], updated


def check_modes(npu, spec, run_mode, **changes):
    """Every activationMode, on a cache with spare rows, as xLLM's has under MTP."""
    torch.manual_seed(0)
    spec = replace(spec, columns=6, history="first", states="all" if run_mode else spec.states)
    x, weight, options = spec.draw()
    pool = options.pop("conv_states")
    expected, expected_pool = expected_in_each_mode(x, weight, pool, options)

    def listed(name):
        return options[name].long().tolist() if torch.is_tensor(options.get(name)) else []

    call = ConvArguments(
        x=x,
        weight=weight.T.contiguous(),
        bias=options.get("bias"),
        queryStartLoc=[] if spec.batched else listed("cu_seqlens") or [0, len(x)],
        cacheIndices=listed("cache_indices"),
        initialStateMode=listed("has_initial_state"),
        numAcceptedTokens=listed("num_accepted_tokens"),
        runMode=run_mode,
        qDim=options["q_dim"],
        kDim=options["k_dim"],
        vDim=options["v_dim"],
    )._replace(**changes)
    for mode, parts in enumerate(expected):
        cache, y = pool.mT.contiguous(), torch.full(x.shape, torch.nan, dtype=spec.out_dtype)
        npu.caller.call(CONV, call._replace(convStates=cache, activationMode=mode, y=y))
        require_same("convStates", cache.mT, expected_pool)
        actual = y.flatten().split([part.numel() for part in parts])
        assert max(map(_share_of_tolerance, actual, parts)) <= 1, mode


@pytest.mark.parametrize("case", sampled(with_fp16_twins(c for c in MATRIX if not c.large)))
def test_matrix_in_every_mode(npu, case):
    for run_mode in (0, 1):
        check_modes(npu, spec_of(case), run_mode)


@pytest.mark.parametrize(
    ("spec", "run_mode", "changes"),
    [
        pytest.param(Conv((1,) * 5), 1, {"queryStartLoc": None}, id="a token a row"),
        pytest.param(Conv((2, 0, 1)), 1, {}, id="as many rows as sequences"),
        pytest.param(Conv((3, 3), batched=True), 0, {"queryStartLoc": [0, 3, 6]}, id="batched"),
        pytest.param(Conv((4, 2), accepted=(3, 1), bias=True), 1, {}, id="verification"),
        pytest.param(Conv((4,), accepted=(1,)), 1, {"numAcceptedTokens": [0]}, id="none accepted"),
        pytest.param(Conv((2, 3), slots=(0, 1)), 0, {"cacheIndices": []}, id="spare slots"),
        pytest.param(Conv((2, 3)), 0, {"bias": torch.empty(0, dtype=BF16)}, id="empty bias"),
        pytest.param(Conv((2, 3), slots=(1, -1)), 0, {"cacheIndices": [1, 0], "padSlotId": 0}),
    ],
)
@each_dtype
def test_form_of_call(npu, spec, run_mode, changes, dtype):
    check_modes(npu, replace(spec, dtype=dtype, out_dtype=dtype), run_mode, **changes)


@pytest.mark.parametrize("resumes", [False, True])
@each_dtype
def test_xllms_call_of_the_delta_rule(npu, resumes, dtype):
    """Q, K and V are views of one buffer, the scale is 1, and the scratch is left alone."""
    torch.manual_seed(0)
    spec = Delta((2, 9), dtype=dtype)
    tokens = spec.draw_tokens()
    parts = torch.cat([t.flatten() for t in tokens[:3]]).split([t.numel() for t in tokens[:3]])
    q, k, v = (part.view_as(t) for part, t in zip(parts, tokens, strict=False))
    starts = torch.tensor([0, 2, 11], dtype=torch.int32)
    initial, scratch = torch.randn(2, 2, 128, 128, dtype=dtype), torch.zeros(128, 128)
    out, final = torch.empty_like(v), torch.empty(4, 128, 128, dtype=dtype)
    masks, intermediates = [scratch] * 3, [scratch] * 10
    arguments = [q, k, v, *tokens[3:], *masks, starts, initial, 4, resumes, out, *intermediates]
    npu.caller.call(DELTA, DeltaArguments(*arguments, final))

    expected = ops.reference.chunk_gated_delta_rule(
        *(t.double() for t in tokens),
        scale=1.0,
        cu_seqlens=starts,
        initial_state=initial.double() if resumes else None,
        output_final_state=True,
    )
    for actual, exact in zip((out, final), expected, strict=True):
        assert (actual.view_as(exact) - exact).norm() <= spec.tolerance * exact.norm()
    assert not scratch.any()
