"""The C ABI: its headers, its growth rules, and the library as a C program sees it."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import torch

from prefillkit import ops
from prefillkit.ops.conv1d_qkv import backward as conv_backward
from prefillkit.ops.conv1d_qkv import native as conv
from prefillkit.ops.gated_delta import backward as delta_backward
from prefillkit.ops.gated_delta import native as delta
from prefillkit.ops.gated_norm import backward as norm_backward
from prefillkit.ops.gated_norm import native as norm
from prefillkit.ops.hyper_connection import native as hyper
from prefillkit.ops.index_topk import native as topk
from prefillkit.ops.norm_rope import native as rope
from prefillkit.ops.packed_linear import native as packed
from prefillkit.ops.runtime.library import abi
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.softmax_pool import native as pool
from prefillkit.ops.sparse_attention import native as sparse
from prefillkit.ops.transpose_quant import native as quant
from prefillkit.ops.widening_linear import native as linear
from tests.ops.inputs import chunk_call, conv_call, quant_call, update_call

INCLUDE = Path(ops.__file__).parent
HEADERS = sorted(INCLUDE.glob("*/*abi.h"))
ENTRIES = (conv.ENTRY, delta.CHUNK, norm.ENTRY, quant.ENTRY, sparse.ENTRY, topk.ENTRY, linear.ENTRY)
ENTRIES += (hyper.COLLAPSE, hyper.EXPAND, rope.ENTRY, packed.ENTRY, pool.ENTRY)
ENTRIES += (conv_backward.ENTRY, delta_backward.ENTRY, norm_backward.ENTRY)
STRUCTS = {"pk_tensor": abi.TensorView, "pk_context": abi.Context}
STRUCTS |= {entry.struct.__name__: entry.struct for entry in ENTRIES}
C_TYPES = {ctypes.c_int64: "int64_t", ctypes.c_double: "double", abi.TensorView: "pk_tensor"}


def test_ctypes_declarations_match_the_headers():
    facts = {"PK_ABI_VERSION": abi.ABI_VERSION, "PK_QUANT_BLOCK": quant.BLOCK}
    facts |= {"PK_CONV1D_SILU": conv.SILU, "PK_CONV1D_L2NORM": conv.L2NORM}
    facts |= {f"PK_{status.name}": status.value for status in abi.Status}
    facts |= {f"PK_{str(t).split('.')[1].upper()}": code for t, code in abi.DTYPE_CODES.items()}
    for name, struct in STRUCTS.items():
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            if kind in C_TYPES:
                facts[f"_Generic((({name}*)0)->{field}, {C_TYPES[kind]}: 1, default: 0)"] = 1
    lines = ["#include <stddef.h>", *(f'#include "{header}"' for header in HEADERS)]
    lines += [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    compiler = ["c++", "-x", "c", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-"]
    subprocess.run(compiler, input="\n".join(lines), text=True, check=True)


def test_the_library_exports_the_headers_functions_and_nothing_else():
    declared = {
        name for h in HEADERS for name in re.findall(r"PK_API [^(]*?(pk_\w+)\(", h.read_text())
    }
    listing = subprocess.check_output(["nm", "-D", "--defined-only", CpuBackend().path], text=True)
    assert {line.split()[-1] for line in listing.splitlines()} == declared


def test_the_manuals_c_program_runs(tmp_path):
    library, program = CpuBackend().path, tmp_path / "program"
    source = Path(__file__).parents[2] / "examples" / "c_abi.c"
    link = [f"-L{library.parent}", "-lprefillkit_cpu", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["c++", "-x", "c", source, f"-I{INCLUDE}", *link, "-o", program], check=True)
    assert subprocess.check_output([program], text=True).split() == ["10", "21", "32"]


class Altered(CpuBackend):
    """Changes a call on its way to the library, as a C caller might have written it."""

    def __init__(self, alter):
        super().__init__()
        self.alter = alter

    def launch(self, entry, args, context):
        super().launch(entry, self.alter(args, context) or args, context)


def with_new_field(value):
    def alter(args, _):
        class Newer(type(args)):
            _fields_ = (("added", ctypes.c_int64),)

        newer = Newer.from_buffer_copy(bytes(args) + bytes(8))
        newer.size, newer.added = ctypes.sizeof(Newer), value
        return newer

    return alter


@pytest.mark.parametrize(
    ("operator", "make"),
    [
        (ops.causal_conv1d_qkv, conv_call),
        (ops.chunk_gated_delta_rule, chunk_call),
        (ops.gated_delta_rule_update, update_call),
        (ops.fused_transpose_split_quant, quant_call),
    ],
)
def test_a_newer_callers_field_is_refused_unless_zero(operator, make):
    with route_cpu_tensors(Altered(with_new_field(0))):
        operator(**make())
    with route_cpu_tensors(Altered(with_new_field(1))), pytest.raises(ValueError, match="predates"):
        operator(**make())


def test_fields_that_an_older_caller_lacks_read_as_zero():
    def shorten(args, _):
        args.size = conv.ENTRY.struct.pad_slot_id.offset

    with route_cpu_tensors(Altered(shorten)):
        v = ops.causal_conv1d_qkv(**conv_call() | {"cache_indices": [0, 1]})[2]
    assert not v[:3].any() and v[3:].all()


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda args, _: setattr(args, "size", 0), "size field"),
        (lambda args, _: setattr(args, "flags", 8), "flags sets a bit"),
        (lambda args, _: setattr(args, "q_dim", 1024), "q_dim"),
        (lambda args, _: setattr(args.weight, "data", None), "weight is null"),
        (lambda args, _: setattr(args.x, "dtype", 4), "x cannot have dtype 4"),
        (
            lambda args, _: args.out.shape.__setitem__(0, 5),
            "out has size 5 on axis 0, expected 1536",
        ),
        (lambda _, context: setattr(context, "workspace_bytes", 64), "workspace"),
        (lambda _, context: setattr(context, "cpu_isa", b"sse9"), "cpu_isa is 'sse9'"),
    ],
)
def test_a_bad_c_call_gets_a_message(alter, message):
    with route_cpu_tensors(Altered(alter)), pytest.raises(ValueError, match=message):
        ops.causal_conv1d_qkv(**conv_call())


class Measuring(CpuBackend):
    def run(self, entry, args, device):
        context = self.context(device)
        context.threads = 1
        self.bytes = self.workspace_bytes(entry, args, context)


def test_scratch_is_under_1_mib_a_thread_for_the_largest_calls(target):
    def vast(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape[-1], dtype=dtype).expand(shape)

    backend = Measuring(target.backend.isa, target.backend.path)
    keys, values, gates = (
        vast(1, 16384, 1, 256),
        vast(1, 16384, 64, 256),
        vast(1, 16384, 64, dtype=torch.float32),
    )
    with route_cpu_tensors(backend):
        ops.chunk_gated_delta_rule(keys, keys, values, gates, gates)
        assert 0 < backend.bytes < 2**20
        ops.causal_conv1d_qkv(
            vast(16384, 10240), vast(10240, 4), q_dim=2048, k_dim=2048, v_dim=6144
        )
        assert 0 < backend.bytes < 2**20
        ops.fused_transpose_split_quant(vast(16384, 7168), [16384])
        assert 0 < backend.bytes < 2**20
