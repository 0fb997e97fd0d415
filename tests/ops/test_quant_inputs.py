"""The quantiser's FP8 input and unpadded counts. The gate's cases hold both to the reference."""

import ctypes
import mmap
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch._dynamo.testing
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from prefillkit import ops
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch.recording import Recording
from prefillkit.ops.transpose_quant.native import ENTRY
from tests.ops.inputs import Altering, outcome, quant_call, routed_quant_call

QUANT = ops.fused_transpose_split_quant
FP32, FP8, E8M0 = torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu


def dequantised(call):
    x, scales = call["x"].float(), call["input_scales"].float()
    x *= scales[:, torch.arange(x.shape[1]) // 128]
    return call | {"x": x.bfloat16(), "input_scales": None}


def padded(call):
    counts = call["tokens_per_expert"]
    parts = call["x"][: sum(counts)].split_with_sizes(counts)
    parts = [pad(part, (0, 0, 0, -len(part) % 128)) for part in parts]
    return {"x": torch.cat(parts), "tokens_per_expert": [len(part) for part in parts]}


@given(
    counts=st.lists(st.integers(0, 260), min_size=1, max_size=4),
    columns=st.integers(1, 700),
    scales=st.sampled_from([FP32, E8M0]),
)
def test_both_give_the_plain_paths_bits(targets, counts, columns, scales):
    call = routed_quant_call(counts, columns, scales)
    in_bf16 = dequantised(call)
    expected = outcome(QUANT, padded(in_bf16))
    for target in targets:
        with target.running():
            assert outcome(QUANT, call) == outcome(QUANT, in_bf16) == expected


@pytest.mark.parametrize("scales", [FP32, E8M0])
def test_every_code_at_every_exponent_of_the_scale(targets, scales):
    # A block has one row, so a column's stored scale tells its value's bits. NaN is left to the
    # gate's cases, as it would send its band of columns down the path that takes anything.
    codes = torch.arange(128, dtype=torch.uint8) % 127 | torch.randint(2, (128,)).byte() << 7
    exponents = torch.arange(255)[None]
    if scales == FP32:
        fractions = torch.tensor([0, 0x8000, 0x18000, 0x123456, 0x7FFFFF, 1 << 31])[:, None]
        given = (exponents << 23 | fractions).int().view(FP32)
    else:
        given = exponents.byte().view(E8M0)
    for row in given[:, None]:
        call = {"x": codes.repeat(1, 255).view(FP8), "tokens_per_expert": [1], "pad": True}
        call["input_scales"] = row
        (codes_wanted,), (scales_wanted,) = QUANT(**dequantised(call))
        for target in targets:
            with target.running():
                (out,), (stored,) = QUANT(**call)
            assert torch.equal(stored, scales_wanted)
            assert torch.equal(out[:, 0].view(torch.uint8), codes_wanted[:, 0].view(torch.uint8))


def test_rows_with_a_table_beside_rows_without(targets):
    call = routed_quant_call([131], 160, FP32)
    factors = torch.tensor([1, -1, 1, 2.0**-120, -1, 1, 1]).repeat(len(call["x"]))
    call["input_scales"] = call["input_scales"] * factors[: len(call["x"]), None]
    (wanted,), (scales_wanted,) = QUANT(**dequantised(call))
    for target in targets:
        with target.running():
            (out,), (stored,) = QUANT(**call)
        assert torch.equal(stored, scales_wanted)
        assert torch.equal(out.view(torch.uint8), wanted.view(torch.uint8))


def before_a_guard_page(tensor, rows):
    """A tensor with `tensor`'s first rows, whose others cannot be read."""
    kept = tensor[:rows].view(torch.uint8).flatten()
    edge = -(-len(kept) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, edge + mmap.PAGESIZE), dtype=torch.uint8)
    placed = memory[edge - len(kept) :][: tensor.nbytes]
    placed[: len(kept)] = kept
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + edge), 1, 0) == 0
    return placed.view(tensor.dtype).view(tensor.shape)


@pytest.mark.parametrize("form", [dict, dequantised])
@pytest.mark.parametrize("columns", [160, 33])
def test_rows_past_the_last_expert_are_not_read(target, form, columns):
    def show_the_last_rows(args):
        args.x.shape[0] += 3
        args.input_scales.shape[0] += 3

    call = form(routed_quant_call((5, 130), columns))
    guarded = {n: before_a_guard_page(t, 135) for n, t in call.items() if torch.is_tensor(t)}
    backend = Altering(show_the_last_rows, target.backend.isa, target.backend.path)
    with route_cpu_tensors(backend):
        actual = outcome(lambda: QUANT(**call | guarded), {})
    assert actual == outcome(QUANT, call)


@pytest.mark.parametrize("scales", [FP32, E8M0])
def test_a_repeated_call_is_replayed_on_its_own_tensors(scales, monkeypatch):
    ran, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda self, t: (ran.append(self), run(self, t))[1])
    with route_cpu_tensors(CpuBackend()):
        for _ in range(5):
            call = routed_quant_call(scales=scales)
            assert outcome(QUANT, call) == outcome(ops.reference.fused_transpose_split_quant, call)
    assert len(ran) == 3


@pytest.mark.parametrize(
    ("backend", "scales"),
    [("aot_eager", FP32), pytest.param("inductor", E8M0, marks=pytest.mark.nightly)],
)
def test_a_routers_changing_counts_share_a_graph(backend, scales):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    compiled = torch.compile(QUANT, fullgraph=True, backend=counter)
    for counts in ((200, 31), (77, 300), (0, 128), (1, 0), (129, 5)):
        call = routed_quant_call(counts, scales=scales)
        assert outcome(compiled, call) == outcome(QUANT, call)
    assert counter.frame_count == 2
    with pytest.raises(ValueError, match="sums to 200, expected at most x's 137 rows"):
        compiled(**call | {"tokens_per_expert": [100, 100]})


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.nightly)]
)
def test_compiled_into_given_outputs(backend):
    call = routed_quant_call(scales=E8M0)
    out = tuple([torch.zeros_like(t) for t in ts] for ts in QUANT(**call))
    torch.compiler.reset()
    torch.compile(QUANT, fullgraph=True, backend=backend)(**call, out=out)
    assert outcome(lambda: out, {}) == outcome(QUANT, call)


def test_the_operator_passes_opcheck():
    call = routed_quant_call()
    arguments = call["x"].view(torch.uint8), [5, 0, 130], False, call["input_scales"], True
    torch.library.opcheck(torch.ops.prefillkit._transpose_quant.default, arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_scales": None}, "x is torch.float8_e4m3fn, expected input_scales"),
        ({"x": torch.zeros(138, 160).bfloat16()}, "input_scales was given, but it needs x in"),
        ({"x": torch.zeros(138, 160).to(torch.float8_e5m2)}, "x is torch.float8_e5m2"),
        ({"x": torch.zeros(138, 160).byte()}, "x is torch.uint8"),
        ({"input_scales": 1.0}, "input_scales is float"),
        ({"input_scales": torch.ones(138, 2).byte()}, "input_scales is torch.uint8"),
        ({"input_scales": torch.ones(138, 1)}, r"has shape \[138, 1\], expected \[138, 2\]"),
        ({"input_scales": torch.ones(135, 2)}, r"input_scales has shape \[135, 2\]"),
        ({"input_scales": torch.ones(138, 2, device="meta")}, "input_scales is on meta"),
        ({"input_scales": torch.ones(138, 2, requires_grad=True)}, "input_scales requires grad"),
        ({"pad": 1}, "pad is 1, expected True or False"),
        ({"pad": False}, r"tokens_per_expert\[0\] is 5, .* or pad=True"),
        ({"tokens_per_expert": [9, 0, 130]}, "sums to 139, expected at most x's 138 rows"),
        ({"tokens_per_expert": torch.tensor([5, -1, 130])}, r"tokens_per_expert\[1\] is -1"),
    ],
)
def test_bad_input_is_refused_before_any_write(change, message):
    call = routed_quant_call()
    out = tuple([torch.zeros_like(t) for t in ts] for ts in QUANT(**call))
    for targets in (None, out):
        with pytest.raises((ValueError, TypeError), match=message):
            QUANT(**call | change, out=targets)
    assert not any(t.view(torch.uint8).any() for ts in out for t in ts)


def test_outputs_must_have_room_for_the_padding():
    out = [torch.empty(160, 5, dtype=FP8)], [torch.empty(1, 160)]
    with pytest.raises(ValueError, match=r"has shape \[160, 5\], expected \[160, 128\]"):
        QUANT(**routed_quant_call((5,)), out=out)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda args: setattr(args, "pad", 0), "without pad, tokens_per_expert must be multiples"),
        (lambda args: setattr(args.x, "dtype", 2), "if and only if there are input_scales"),
        (lambda args: setattr(args.input_scales, "dtype", 0), "if and only if there are"),
        (lambda args: setattr(args.input_scales, "dtype", 2), "input_scales must be float32"),
        (lambda args: setattr(args.input_scales, "data", None), "input_scales is null"),
        (lambda args: args.input_scales.shape.__setitem__(1, 1), "size 1 on axis 1, expected 2"),
        (lambda args: args.tokens_per_expert.__setitem__(1, 1), "sum to more than x's rows"),
    ],
)
def test_a_bad_c_call_gets_a_message(alter, message):
    with route_cpu_tensors(Altering(alter)), pytest.raises(ValueError, match=message):
        QUANT(**routed_quant_call())


def test_a_struct_that_ends_before_the_new_fields_means_what_it_did():
    def shorten(args):
        args.size, args.input_scales.dtype = ENTRY.struct.input_scales.offset, 1

    call = quant_call()
    with route_cpu_tensors(Altering(shorten)):
        actual = outcome(QUANT, call)
    assert actual == outcome(QUANT, call)


def test_the_examples_weight_gradients_follow_bf16s(capsys):
    example = Path(__file__).parents[2] / "examples" / "moe_weight_gradients.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert ", 0]" in printed
    # Rounding to e4m3 costs 2.7%. That adds in squares: three times for gate_up, twice for down.
    gate_up, down = map(float, re.findall(r"([\d.]+)%", printed))
    assert 0 < gate_up < 5 and 0 < down < 4.2
