"""Running ggml's CPU operators on torch's memory, through ctypes."""

import ctypes
import os
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .peer import Absent

#: It names the folder in which the session `bench` has built llama.cpp.
_HOME_VARIABLE = "PREFILLKIT_BENCH_LLAMA_CPP"
_TYPES = {torch.float32: 0, torch.float16: 1}
#: For the nodes' descriptions. Their data is torch's.
_ARENA_BYTES = 1 << 20


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


#: The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, _InitParams),
    "ggml_new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_tensor_alloc": (c_int, *[c_void_p] * 3),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_gated_delta_net": (c_void_p, *[c_void_p] * 7, c_int64),
    "ggml_lightning_indexer": (c_void_p, *[c_void_p] * 5),
    "ggml_top_k": (c_void_p, c_void_p, c_void_p, c_int),
}


def llama_cpp_home() -> Path:
    if not (path := os.environ.get(_HOME_VARIABLE)):
        raise Absent(f"{_HOME_VARIABLE} does not name a build of llama.cpp")
    return Path(path)


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(llama_cpp_home() / "native" / "libggml-cpu.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Graph:
    """Operators that run together, on as many threads as torch has. A node is its address."""

    def __init__(self) -> None:
        self._ggml = _library()
        self._arena = torch.empty(_ARENA_BYTES, dtype=torch.uint8)
        self._context = self._ggml.ggml_init(
            _InitParams(_ARENA_BYTES, self._arena.data_ptr(), True)
        )
        self._graph = self._ggml.ggml_new_graph(self._context)
        self._backend = self._ggml.ggml_backend_cpu_init()
        self._ggml.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        self.data: dict[int, Tensor] = {}

    def input(self, x: Tensor) -> int:
        """A node that holds a copy of x, which has at most four dimensions."""
        sizes = [*reversed(x.shape), *[1] * (4 - x.dim())]
        node = self._ggml.ggml_new_tensor_4d(self._context, _TYPES[x.dtype], *sizes)
        return self._place(node, x.clone(memory_format=torch.contiguous_format))

    def apply(self, operator: str, *arguments: int, dtype: torch.dtype = torch.float32) -> int:
        """A node for an operator's result, whose data is flat."""
        node = getattr(self._ggml, operator)(self._context, *arguments)
        self._ggml.ggml_build_forward_expand(self._graph, node)
        count = self._ggml.ggml_nbytes(node) // dtype.itemsize
        return self._place(node, torch.zeros(count, dtype=dtype))

    def compute(self) -> None:
        if status := self._ggml.ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError(f"ggml's graph ended with status {status}")

    def _place(self, node: int, data: Tensor) -> int:
        buffer = self._ggml.ggml_backend_cpu_buffer_from_ptr(data.data_ptr(), data.nbytes)
        if status := self._ggml.ggml_backend_tensor_alloc(buffer, node, data.data_ptr()):
            raise RuntimeError(f"ggml refused a tensor's memory with status {status}")
        self.data[node] = data
        return node
