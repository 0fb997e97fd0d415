"""The gate's cases through the ACLNN operators, and the convolution's other modes."""

import zlib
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
}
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
    "chunk/as-xllm-bf16",
    "chunk/as-xllm-fp16",
}


def spec_of(case):
    return case.build.__self__


def conv_cases():
    served = (case for case in SERVED if case.name.startswith("conv/"))
    return [case for case in served if case.name not in NOT_IN_ACLNN]


def delta_cases():
    """MegaChunkGdn has no pool, norm or raw gates."""
    for case in SERVED:
        if case.name.startswith("chunk/"):
            spec = spec_of(case)
            if not (spec.pooled or spec.l2norm or spec.raw):
                yield case
    for dtype in (BF16, FP16):
        name, spec = DTYPE_NAMES[dtype], Delta((3, 70), dtype=dtype, state_dtype=dtype)
        yield spec.named(f"as-xllm-{name}")
        yield replace(spec, states="none").named(f"as-xllm-{name}-fresh")
        yield replace(spec, lengths=(96, 32, 130), key_heads=4, heads=12).named(f"27B-tp4-{name}")


def sampled(cases):
    return [
        pytest.param(case, id=case.name, marks=() if case.name in SAMPLE else pytest.mark.nightly)
        for case in cases
    ]


def test_the_matrix_and_the_sample_are_whole():
    assert len(MATRIX) == 512
    assert {case.name for case in (*conv_cases(), *delta_cases())} >= SAMPLE


def assert_passes(case, npu):
    result = judge(case, case.prepare(), Target.emulated("aclnn", npu))
    assert result.status == "passed", result.detail


@pytest.mark.parametrize("case", sampled([*conv_cases(), *delta_cases()]))
def test_gate_case(npu, case):
    npu.blocks = (1, 3, 20, 24)[zlib.crc32(case.name.encode()) % 4]
    assert_passes(case, npu)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=DTYPE_NAMES.get)
def test_a_prompt_that_passes_from_core_to_core(npu, dtype):
    assert_passes(Delta((270,), heads=1, dtype=dtype, state_dtype=dtype).named("relay"), npu)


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


@pytest.mark.parametrize("case", sampled(case for case in MATRIX if not case.large))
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
def test_form_of_call(npu, spec, run_mode, changes):
    check_modes(npu, spec, run_mode, **changes)


@pytest.mark.parametrize("resumes", [False, True])
def test_xllms_call_of_the_delta_rule(npu, resumes):
    """Q, K and V are views of one buffer, the scale is 1, and the scratch is left alone."""
    torch.manual_seed(0)
    tokens = Delta((2, 9)).draw_tokens()
    parts = torch.cat([t.flatten() for t in tokens[:3]]).split([t.numel() for t in tokens[:3]])
    q, k, v = (part.view_as(t) for part, t in zip(parts, tokens, strict=False))
    starts = torch.tensor([0, 2, 11], dtype=torch.int32)
    initial, scratch = torch.randn(2, 2, 128, 128, dtype=BF16), torch.zeros(128, 128)
    out, final = torch.empty_like(v), torch.empty(4, 128, 128, dtype=BF16)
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
        assert (actual.view_as(exact) - exact).norm() <= Delta().tolerance * exact.norm()
    assert not scratch.any()
