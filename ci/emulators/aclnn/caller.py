"""Calls an ACLNN operator with torch tensors, converted as xLLM converts them."""

import ctypes
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_bool, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.int32: 3,
    torch.int64: 9,
    torch.float64: 11,
    torch.bfloat16: 27,
}
#: NCL and NCHW, by the number of axes. Any other is ND.
_FORMAT_CODES = {3: 47, 4: 0}
_ND = 2
#: All ones is a NaN in every float type.
POISON = 0xFF


class AclnnError(RuntimeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


@dataclass(frozen=True)
class View:
    """The arguments of aclCreateTensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: int
    format: int
    offset: int
    storage_elements: int
    storage: int

    @classmethod
    def of(cls, tensor: Tensor) -> "View":
        storage = tensor.untyped_storage()
        return cls(
            tensor.shape,
            tensor.stride(),
            DTYPE_CODES[tensor.dtype],
            _FORMAT_CODES.get(tensor.ndim, _ND),
            int(tensor.storage_offset()),
            storage.nbytes() // tensor.itemsize,
            storage.data_ptr(),
        )


Argument = Tensor | View | list[int] | bool | int | None


def _words(values: Sequence[int]) -> tuple[Any, c_uint64]:
    return (c_int64 * len(values))(*values), c_uint64(len(values))


class Caller:
    """The operators of a folder from `build_package`, on device 0 of the calling thread."""

    def __init__(self, package: Path) -> None:
        self.nnopbase = ctypes.CDLL(str(package / "lib64/libnnopbase.so"))
        self.acl = ctypes.CDLL(str(package / "lib64/libascendcl.so"))
        self.operators = ctypes.CDLL(str(package / "plugin/opp/op_api/lib/libcust_opapi.so"))
        self.nnopbase.aclCreateTensor.restype = c_void_p
        self.nnopbase.aclCreateIntArray.restype = c_void_p
        self.acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
        self.acl.aclrtSetDevice(0)

    def call(self, name: str, arguments: Iterable[Argument], stream: int | None = None) -> None:
        size, executor = self.plan(name, arguments)
        workspace = torch.full((size,), POISON, dtype=torch.uint8)
        self.launch(name, workspace.data_ptr(), size, executor, stream)

    def plan(self, name: str, arguments: Iterable[Argument]) -> tuple[int, int | None]:
        """The first phase. Its tensors and arrays are destroyed before the second, to be strict."""
        size, executor = c_uint64(), c_void_p()
        with ExitStack() as created:
            converted = [self.convert(argument, created) for argument in arguments]
            function = getattr(self.operators, f"{name}GetWorkspaceSize")
            self.check(function(*converted, byref(size), byref(executor)))
        return size.value, executor.value

    def launch(
        self, name: str, workspace: int, size: int, executor: int | None, stream: int | None = None
    ) -> None:
        arguments = c_void_p(workspace), c_uint64(size), c_void_p(executor), c_void_p(stream)
        self.check(getattr(self.operators, name)(*arguments))

    def check(self, status: int) -> None:
        if status:
            raise AclnnError(status, (self.acl.aclGetRecentErrMsg() or b"").decode())

    def convert(self, argument: Argument, created: ExitStack) -> Any:
        if argument is None:
            return c_void_p()
        if isinstance(argument, int):
            return c_bool(argument) if isinstance(argument, bool) else c_int64(argument)
        if isinstance(argument, list):
            array = c_void_p(self.nnopbase.aclCreateIntArray(*_words(argument)))
            created.callback(self.nnopbase.aclDestroyIntArray, array)
            return array
        view = View.of(argument) if isinstance(argument, Tensor) else argument
        address = self.nnopbase.aclCreateTensor(
            *_words(view.shape),
            c_int32(view.dtype),
            _words(view.strides)[0],
            c_int64(view.offset),
            c_int32(view.format),
            *_words([view.storage_elements]),
            c_void_p(view.storage),
        )
        created.callback(self.nnopbase.aclDestroyTensor, c_void_p(address))
        return c_void_p(address)
