"""The emulator catches planted faults, and agrees with another compiler about tensor cores."""

import re
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.sparse_attention.cases import Attention
from prefillkit.ops.transpose_quant.cases import Quant
from tests.cuda.support import faulty, outcome

SPLIT = Delta((800,), heads=1, value_size=16)
WHOLE = Attention(3, 5, 24, hides=True)
PARTS = replace(WHOLE, chosen=250)
WRONG = "times the tolerance"
#: The kernel, a pattern and its replacement, what to run, and what the emulator must say.
FAULTS = {
    "missing-barrier": ("scan", r"bar\.sync\s+0;", "", Delta(), "race"),
    "missing-barrier-after-stores": ("link", r"bar\.sync\s+0;", "", SPLIT, "race|uninitialised"),
    "missing-warp-barrier": ("prepare", r"bar\.warp\.sync\s+-1;", "", Delta(), "race"),
    "late-wait": ("scan", r"wait_group 1", "wait_group 2", Delta(), "has not been waited for"),
    "missing-commit": ("scan", r"cp\.async\.commit_group;", "", Delta(), "has not been waited for"),
    "unguarded-load": ("convolve", r"@p ld\.", "ld.", Conv((9,)), "out of bounds: .* reads"),
    "unguarded-store": ("scan", r"@p st\.", "st.", Delta((9,)), "out of bounds: .* writes"),
    "misaligned": ("quantise", r"(@p st\S+ \[\S+)\]", r"\1+8]", Quant(), "misaligned"),
    "misaligned-matrix": ("scan", r"(ldmatrix.*)\]", r"\1+2]", Delta(), "misaligned"),
    "too-many-threads": ("scan", r"\.maxntid 128", ".maxntid 64", Delta(), "over the limit"),
    "large-parameters": ("scan", r"(param_0)\[\d+", r"\1[40000", Delta(), "over the limit"),
    "norm-barrier": ("norm_wide", r"bar\.sync\s+0;", "", Norm((2, 2048)), "race|uninitialised"),
    "no-root": ("norm_narrow", r"rsqrt\.approx\.f32", "rcp.rn.f32", Norm((2, 128)), WRONG),
    "hidden-rows-read": ("attend16", r"(cp\.async\.cg.*16), \S+;", r"\1, 16;", WHOLE, "bounds|NaN"),
    "hidden-rows-weighed": ("attend16", "0fFF800000", "0f00000000", WHOLE, WRONG),
    "rows-unawaited": ("attend16", "wait_group 0", "wait_group 1", WHOLE, "not been waited for"),
    "parts-not-faded": ("merge", r"(ex2\S+ \S+) \S+;", r"\1 0f00000000;", PARTS, WRONG),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_shipped_ptx_is_caught(build, fault):
    kernel, pattern, replacement, spec, message = FAULTS[fault]
    result = outcome(spec, faulty(build, kernel, pattern, replacement))
    assert result.status == "failed"
    assert re.search(message, result.detail), result.detail


@pytest.mark.parametrize("kept", range(8))
def test_attention_needs_each_of_its_barriers(build, kept):
    barrier = r"bar\.\S*sync[^;]*;"
    gpu = faulty(build, "attend16", rf"(?s)\A((?:.*?{barrier}){{{kept}}}.*?){barrier}", r"\1")
    assert re.search("race|has not been waited for|uninitialised", outcome(WHOLE, gpu).detail)


def test_more_shared_memory_than_the_chip_has_is_refused(build):
    result = outcome(Delta(), EmulatedGpu(build, replace(H100, most_shared_bytes=64 << 10)))
    assert "over the limit: this chip's shared memory" in result.detail


def run_snippet(build, body, *, mode=Mode.CHECK_RACES, threads=64, **launch):
    """`body` finds its thread's number in %r0, and a buffer of 64 words in %rd0."""
    ptx = f"""
        .visible .entry snippet(.param .u64 data) {{
        .reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .pred %p<9>; .shared .align 16 .b8 tile[8192];
        ld.param.u64 %rd0, [data]; mov.u32 %r0, %tid.x; mov.u32 %r8, tile;
        {body} ret; }}"""
    gpu, data = EmulatedGpu(build, H100, mode, ptx), torch.zeros(128, dtype=torch.int32)[:64]
    gpu.launch_kernel("snippet", data, threads=threads, **launch)
    return gpu.launches[0]


OWN_WORD = "mad.lo.s32 %r1, %r0, 4, %r8; mad.wide.u32 %rd1, %r0, 4, %rd0;"
FILLED = OWN_WORD + "st.shared.u32 [%r1], %r0; bar.sync 0;"
LAST = "setp.eq.s32 %p0, %r0, 63;"


@pytest.mark.parametrize(
    ("body", "launch", "message"),
    [
        ("sin.approx.f32 %r1, %r0;", {}, "unknown instruction"),
        ("add.sat.s32 %r1, %r0, 1;", {}, "unknown instruction"),
        ("mov.u32 %r1, %clock;", {}, "unknown operand"),
        (".local .b8 stack[8];", {}, "unknown instruction"),
        (OWN_WORD + "ld.global.u32 %r2, [%rd1+4];", {}, "out of bounds: lane 31 reads"),
        ("st.shared.u32 [tile+8192], %r0;", {}, "out of bounds"),
        ("ld.shared.u32 %r1, [tile];", {}, "uninitialised"),
        # The writer is the last to read, which must not hide the other warp's reads.
        (FILLED + LAST + "ld.shared.u32 %r2, [tile]; @%p0 st.shared.u32 [tile], 0;", {}, "race"),
        (OWN_WORD + "st.global.u32 [%rd1], %r0;", {"blocks": 2}, "race .* of block 1"),
        (LAST + "@%p0 ret; shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;", {}, "part of the warp"),
        ("setp.lt.s32 %p0, %r0, 32; @%p0 ret; bar.sync 0;", {}, "the same barrier"),
        ("", {"threads": 1056}, "over the limit: the threads"),
        ("", {"blocks": 0}, "over the limit: the number of blocks"),
        ("", {"shared": 41 << 10}, "over the limit: shared memory"),
    ],
)
def test_a_faulty_snippet_is_refused(build, body, launch, message):
    with pytest.raises(RuntimeError, match=message):
        run_snippet(build, body, **launch)


@pytest.mark.parametrize(
    ("stride", "access", "conflicts"),
    [(4, "u32 %r2", 0), (0, "u32 %r2", 0), (8, "u32 %r2", 1), (128, "u32 %r2", 31),
     (16, "v4.u32 {%r2, %r3, %r4, %r5}", 0), (128, "v4.u32 {%r2, %r3, %r4, %r5}", 28)],
)  # fmt: skip
def test_bank_conflicts_are_counted(build, stride, access, conflicts):
    body = f"mad.lo.s32 %r1, %r0, {stride}, %r8; ld.shared.{access}, [%r1];"
    assert run_snippet(build, body, mode=Mode.COUNT_TRAFFIC, threads=32).bank_conflicts == conflicts


def test_sectors_are_counted_at_both_levels(build):
    body = OWN_WORD + "ld.global.u32 %r2, [%rd1];" * 2 + "st.global.u32 [%rd1], %r0;" * 2
    launch = run_snippet(build, body, mode=Mode.COUNT_TRAFFIC, blocks=3)
    # The buffer has 8 sectors. L1 serves a block's second load, but never a store.
    assert (launch.l2_sectors, launch.dram_sectors) == (3 * 8 * 3, 8 * 2)


@triton.jit
def matmul(a, b, c, SIZE: tl.constexpr, B_TRANSPOSED: tl.constexpr):
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    at = rows * SIZE + columns
    right = tl.load(b + (columns * SIZE + rows if B_TRANSPOSED else at))
    tl.store(c + at, tl.dot(tl.load(a + at), right))


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("transposed", [False, True])
def test_tritons_matrix_product_comes_out_right(build, name, dtype, transposed):
    constants = {"SIZE": 32, "B_TRANSPOSED": transposed}
    types = {"a": f"*{name}", "b": f"*{name}", "c": "*fp32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(3)}
    source = ASTSource(matmul, types, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", 80, 32), options={"num_warps": 2})
    ptx = kernel.asm["ptx"]
    assert "mma.sync.aligned.m16n8k16" in ptx and "ldmatrix" in ptx
    assert ("x4.trans" in ptx) != transposed

    # Small integers, so that the product is exact.
    a, b = torch.randint(-9, 10, (2, 32, 32), generator=torch.Generator().manual_seed(0)).to(dtype)
    c = torch.zeros(32, 32)
    unused = [torch.empty(0)] * (ptx.count("\t.param ") - 3)
    gpu = EmulatedGpu(build, H100, ptx=ptx)
    gpu.launch_kernel("matmul", a, b, c, *unused, threads=64, shared=kernel.metadata.shared)
    assert torch.equal(c, a.float() @ (b.T if transposed else b).float())
