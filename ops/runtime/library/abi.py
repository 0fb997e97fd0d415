"""The C ABI's types in ctypes. An operator's struct is read from its abi.h."""

import ctypes
import re
import struct
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from enum import IntEnum
from pathlib import Path

import torch

ABI_VERSION = 4
#: From this version, a zeroed struct is a safe one, and flags ask for anything else. An earlier
#: library takes every zero as given, checks no index, and would refuse the flags.
FLAGS_SINCE = 4
_MOST_AXES = 4


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 1
    UNSUPPORTED = 2
    RUNTIME_ERROR = 3


DTYPE_CODES = {
    torch.float32: 1,
    torch.bfloat16: 2,
    torch.float16: 3,
    torch.int32: 4,
    torch.int64: 5,
    torch.bool: 6,
    torch.uint8: 7,
}


class TensorView(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int64),
        ("shape", c_int64 * _MOST_AXES),
        ("stride", c_int64 * _MOST_AXES),
    )


class Context(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("stream", c_void_p),
        ("device", c_int64),
        ("parallel_for", c_void_p),
        ("threads", c_int64),
        ("cpu_isa", c_char_p),
        ("trusts_indices", c_int64),
    )


#: A field's C type, without `const` and spaces. The last two point at tables in host memory.
_FIELD_TYPES = {
    "pk_tensor": TensorView,
    "int64_t": c_int64,
    "double": c_double,
    "int64_t*": POINTER(c_int64),
    "void**": POINTER(c_void_p),
}


def argument_struct(header: Path, entry: str) -> type[ctypes.Structure]:
    """The struct that an entry point takes, as its header declares it."""
    source = re.sub(r"/\*.*?\*/|\bconst\b", "", header.read_text(encoding="utf-8"), flags=re.S)
    if not (declaration := re.search(rf"\b{entry}\(\s*(\w+)\s*\*", source)):
        raise ValueError(f"{header} does not declare {entry}")
    (body,) = re.findall(rf"struct {declaration[1]} {{(.*?)}}", source, re.S)
    fields = [
        (name, _FIELD_TYPES["".join(kind.split())])
        for kind, name in re.findall(r"([^;]+?)(\w+);", body)
    ]
    return type(declaration[1], (ctypes.Structure,), {"_fields_": fields})


def _view_layout(rank: int) -> struct.Struct:
    axes = f"{rank}q{8 * (_MOST_AXES - rank)}x"
    return struct.Struct(f"Qq{axes}{axes}")


_VIEW_WRITERS = [_view_layout(rank).pack_into for rank in range(_MOST_AXES + 1)]


def describe(tensor: torch.Tensor, args: ctypes.Structure, offset: int) -> None:
    """Fill in the pk_tensor at `offset`. The caller keeps `tensor` alive until the call returns."""
    shape, code = tensor.shape, DTYPE_CODES[tensor.dtype]
    _VIEW_WRITERS[len(shape)](args, offset, tensor.data_ptr(), code, *shape, *tensor.stride())
