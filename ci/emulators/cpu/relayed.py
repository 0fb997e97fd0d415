"""A CPU backend whose calls run in relay.cpp, with their tensors copied through a shared file."""

import ctypes
import mmap
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from prefillkit.ops.runtime.library.abi import DTYPE_CODES, TensorView
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.transpose_quant.native import padded

ADDRESS, BYTES = 1 << 36, 1 << 28
ELEMENT_BYTES = {code: dtype.itemsize for dtype, code in DTYPE_CODES.items()}


def extent(view: TensorView) -> int:
    """The bytes from a tensor's first element through its last. Unused axes have no stride."""
    axes = [(size, stride) for size, stride in zip(view.shape, view.stride, strict=True) if stride]
    if not view.data or any(size == 0 for size, _ in axes):
        return 0
    last: int = sum((size - 1) * stride for size, stride in axes)
    return (last + 1) * ELEMENT_BYTES[view.dtype]


class Transfer:
    """One call's memory, as copied into the shared file."""

    def __init__(self, shared: mmap.mmap, base: int = ADDRESS) -> None:
        self.shared, self.base, self.end = shared, base, 0
        self.copies: list[tuple[int, int, int]] = []

    def send(self, address: int, size: int, *, returns: bool = True) -> int:
        """Where the relay sees these bytes, which keep their alignment."""
        at = -(-self.end // 64) * 64 + (address or 0) % 64
        self.end = at + size
        self.shared[at : self.end] = ctypes.string_at(address, size)
        if returns:
            self.copies.append((address, at, size))
        return self.base + at

    def send_object(self, value: Any) -> int:
        return self.send(ctypes.addressof(value), ctypes.sizeof(value), returns=False)

    def send_arguments(self, original: ctypes.Structure) -> int:
        args = type(original).from_buffer_copy(original)
        for name, kind, *_ in args._fields_:
            if kind is TensorView and (view := getattr(args, name)).dtype:
                view.data = self.send(view.data, extent(view))
        if experts := getattr(args, "experts", 0):
            counts = args.tokens_per_expert[:experts]
            tables = {"tokens_per_expert": counts}
            for name, rows_per_byte in (("outs", 1), ("scales", 32)):
                sizes = (rows * args.x.shape[1] // rows_per_byte for rows in padded(counts))
                tables[name] = list(map(self.send, getattr(args, name)[:experts], sizes))
            for name, entries in tables.items():
                address = self.send_object((ctypes.c_int64 * experts)(*entries))
                setattr(args, name, ctypes.cast(address, type(getattr(args, name))))
        if table := getattr(args, "addresses", None):
            names = "gate", "up", "down", "gate_scale", "up_scale", "down_scale"
            extents = [extent(getattr(args, name)) for name in names] * args.gate.shape[0]
            moved = [self.send(table[n], size) for n, size in enumerate(extents)]
            address = self.send_object((ctypes.c_int64 * len(moved))(*moved))
            args.addresses = ctypes.cast(address, type(table))
        return self.send_object(args)

    def receive(self) -> None:
        for address, at, size in self.copies:
            ctypes.memmove(address, self.shared[at : at + size], size)


class RelayedBackend(CpuBackend):
    def __init__(self, level: str, process: "subprocess.Popen[str]", shared: mmap.mmap) -> None:
        super().__init__()
        self.level, self.process, self.shared = level, process, shared

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        assert self.process.stdout
        transfer = Transfer(self.shared)
        print(entry, transfer.send_arguments(args), self.level, file=self.process.stdin, flush=True)
        status, _, message = self.process.stdout.readline().partition(" ")
        if status != "0":
            raise RuntimeError(message or "the relay died")
        transfer.receive()
        self.calls += 1


@contextmanager
def relayed(command: Sequence[str], level: str) -> Iterator[RelayedBackend]:
    """`command` starts the relay on a library."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(BYTES)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            mmap.mmap(file.fileno(), BYTES) as shared,
            subprocess.Popen([*command, file.name, str(ADDRESS), str(BYTES)], **pipes) as process,
        ):
            yield RelayedBackend(level, process, shared)
