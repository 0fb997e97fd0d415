"""The C ABI: its headers, its growth rules, and the library as a C program sees it."""

import ctypes
import re
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from prefillkit import ops
from prefillkit.ops.conv1d_qkv import native as conv
from prefillkit.ops.runtime.library import abi
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch.entry_point import entry_points
from prefillkit.ops.transpose_quant import native as quant
from tests.ops.inputs import (
    attention_call,
    causal_call,
    chunk_call,
    conv_call,
    delta_tokens,
    outcome,
    paged_call,
    quant_call,
    topk_call,
    update_call,
)

CONV, CHUNK, UPDATE = ops.causal_conv1d_qkv, ops.chunk_gated_delta_rule, ops.gated_delta_rule_update
SPARSE, CAUSAL = ops.sparse_attention, ops.causal_attention
INCLUDE = Path(ops.__file__).parent
HEADERS = sorted(INCLUDE.glob("*/*abi.h"))
STRUCTS = {"pk_tensor": abi.TensorView, "pk_context": abi.Context}
STRUCTS |= {entry.struct.__name__: entry.struct for entry in entry_points().values()}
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
    # Only the ACLNN operators call that one.
    headers = [header for header in HEADERS if header.parent.name != "composite"]
    declared = {
        name for h in headers for name in re.findall(r"PK_API [^(]*?(pk_\w+)\(", h.read_text())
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
        class Newer(ctypes.Structure):
            _fields_ = (*args._fields_, ("added", ctypes.c_int64))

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


def zeroing(*fields, ends_before=None):
    """A backend whose caller leaves these fields zero, or whose struct is an earlier one."""

    def alter(args, _):
        for field in fields:
            setattr(args, field, 0)
        if ends_before:
            args.size = getattr(type(args), ends_before).offset

    return route_cpu_tensors(Altered(alter))


@pytest.mark.parametrize(
    ("operator", "make", "slots"),
    [
        (CONV, conv_call, "cache_indices"),
        (CHUNK, chunk_call, "state_indices"),
        (UPDATE, update_call, "state_indices"),
    ],
)
def test_slot_0_is_padding_only_if_the_caller_says_so(operator, make, slots):
    call = make() | {slots: [0, 2]}
    live, first, second = (outcome(operator, call | {"pad_slot_id": n}) for n in (-1, 0, 2))
    assert live != first != second != live
    with zeroing("pad_slot_id", "pad_slot_id_is_set"):
        assert outcome(operator, call) == live
    with zeroing("pad_slot_id_is_set"):
        assert outcome(operator, call | {"pad_slot_id": 2}) == second
    for end in "pad_slot_id", "pad_slot_id_is_set":
        with zeroing("pad_slot_id", ends_before=end):
            assert outcome(operator, call) == first


@pytest.mark.parametrize(
    ("operator", "make", "field"),
    [
        (CONV, conv_call, "bias"),
        (UPDATE, update_call, "A_log"),
        (SPARSE, attention_call, "kv_valid"),
    ],
)
def test_only_an_earlier_struct_leaves_a_tensor_out_by_its_dtype(operator, make, field):
    def alter(args, _, earlier=False):
        getattr(args, field).data = 64
        if earlier:
            flags = (name for name, _ in args._fields_ if name.endswith("_is_set"))
            args.size = getattr(type(args), next(flags)).offset

    with route_cpu_tensors(Altered(alter)), pytest.raises(ValueError, match="data but no dtype"):
        operator(**make())
    with route_cpu_tensors(Altered(partial(alter, earlier=True))):
        operator(**make())


def gradient_of_q(q, **arguments):
    q = q.detach().requires_grad_()
    return torch.autograd.grad(CHUNK(q, **arguments)[0].sum(), q)


@pytest.mark.parametrize(
    ("operator", "make"),
    [
        (CHUNK, chunk_call),
        (UPDATE, update_call),
        (gradient_of_q, lambda: delta_tokens(20)),
        (SPARSE, attention_call),
    ],
)
def test_a_scale_is_zero_only_if_the_caller_says_so(operator, make):
    call = make()
    default, zero = (outcome(operator, call | {"scale": scale}) for scale in (None, 0.0))
    assert default != zero
    with zeroing("scale", "scale_is_set"):
        assert outcome(operator, call) == default
    with zeroing("scale", ends_before="scale_is_set"):
        assert outcome(operator, call) == zero


def test_a_plugin_of_abi_3_is_given_no_flag():
    def check(args, context):
        assert not any(bytes(args)[type(args).pad_slot_id_is_set.offset :])
        assert not context.trusts_indices

    backend = Altered(check)
    backend.abi_version = 3
    with route_cpu_tensors(backend):
        CONV(**conv_call(), pad_slot_id=0)
        UPDATE(**update_call(), pad_slot_id=0, scale=0.0)
    assert backend.calls == 2


@pytest.mark.parametrize(
    ("operator", "make", "field"),
    [
        (CONV, conv_call, "conv_states"),
        (UPDATE, update_call, "states"),
        (CHUNK, lambda: delta_tokens(20) | {"output_final_state": True}, "final_state"),
        (gradient_of_q, lambda: delta_tokens(20), "grad_q"),
        (SPARSE, attention_call, "out"),
        (CAUSAL, causal_call, "out"),
        (ops.index_topk, topk_call, "out"),
    ],
)
def test_a_result_whose_strides_were_left_zero_is_refused(operator, make, field):
    def forget(args, _):
        if hasattr(args, field):
            strides = getattr(args, field).stride
            strides[:] = [stride == 1 for stride in strides]

    with route_cpu_tensors(Altered(forget)), pytest.raises(ValueError, match=f"{field} is written"):
        operator(**make())


def verifying(slots, accepted, lengths=(2, 1)):
    return update_call(lengths) | {"state_indices": slots, "num_accepted_tokens": accepted}


def drafts(accepted, bounds):
    options = {"history": "first", "num_accepted_tokens": accepted, "cu_seqlens": bounds}
    return conv_call() | options | {"conv_states": torch.zeros(4, 128, 5)}


def changed(make, name, value):
    call = make()
    call[name].view(-1)[-1] = value
    return call


@pytest.mark.parametrize(
    ("operator", "make", "message"),
    [
        (CONV, lambda: conv_call() | {"cache_indices": [1, 4]}, r"cache_indices\[1\] holds 4"),
        (CONV, lambda: conv_call() | {"cache_indices": [1, 1]}, "slot 1 twice"),
        (CONV, lambda: conv_call() | {"cu_seqlens": [0, 3, 13]}, r"cu_seqlens\[2\] holds 13"),
        (CONV, lambda: drafts([1, 4], [0, 3, 6]), r"tokens\[1\] holds 4, expected 1 to 3"),
        (CONV, lambda: drafts([1, 1], [0, 3, 7]), "verifies more tokens"),
        (CHUNK, lambda: chunk_call() | {"cu_seqlens": [1, 3, 5]}, "must start at 0"),
        (CHUNK, lambda: chunk_call() | {"cu_seqlens": [0, 3, 2]}, r"cu_seqlens\[2\] holds 2"),
        (UPDATE, lambda: update_call() | {"state_indices": [-2, 0]}, "holds -2"),
        (UPDATE, lambda: verifying([[0, 1], [2, 1]], [1, 1]), "slot 1 twice"),
        (UPDATE, lambda: verifying([[0, 1], [2, 3]], [1, 0]), r"tokens\[1\] holds 0"),
        (UPDATE, lambda: verifying([[0, 1], [2, 3]], [1, 1], (3, 1)), "verifies more tokens"),
        (CAUSAL, lambda: changed(paged_call, "page_table", 6), "page_table"),
        (CAUSAL, lambda: causal_call(keys=(2, 50)), "fewer keys than queries"),
        (CAUSAL, lambda: paged_call() | {"cu_seqlens_k": [0, 9, 74]}, "more keys than its pages"),
        (SPARSE, lambda: changed(attention_call, "window", 999), "window"),
        (SPARSE, lambda: changed(attention_call, "indices", -2), "indices"),
        (ops.index_topk, lambda: changed(topk_call, "key_range", -1), "key_range"),
    ],
)
def test_index_values_are_checked_unless_the_context_is_an_earlier_one(operator, make, message):
    def distrust(_, context):
        context.trusts_indices = False

    def shorten(_, context):
        context.size = abi.Context.trusts_indices.offset

    with route_cpu_tensors(Altered(distrust), as_device=True):
        with pytest.raises(ValueError, match=f"cpu backend: .*{message}"):
            operator(**make())
        UPDATE(**verifying([[0, 1], [-1, -1]], [2, 0]))
        CONV(**drafts([3, 9], [0, 3, 12]) | {"cache_indices": [0, -1]})
    with route_cpu_tensors(Altered(shorten), as_device=True):
        operator(**make())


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


def test_a_result_that_is_not_written_is_nan_in_these_tests():
    backend = CpuBackend()
    backend.library.pk_conv1d_qkv = lambda *_: 0
    with route_cpu_tensors(backend):
        assert all(result.isnan().all() for result in CONV(**conv_call()))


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
