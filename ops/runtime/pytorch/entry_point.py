"""One of an operator's C entry points: which backends have it, what they take, and calling it."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .. import of_each_operator
from ..library.abi import FLAGS_SINCE, TensorView, argument_struct, describe
from ..library.backend import Backend
from ..library.limits import Takes
from ..library.selection import backend_for
from . import first_use, indices, replay

_declared: dict[str, "EntryPoint"] = {}


class EntryPoint:
    """The entry point `name`, from the abi.h that lies beside the file `module`.

    `operator` is the function that calls it, if that has another name. The CPU takes every call,
    and `accelerators` are the other backends that have a kernel. "triton" serves CUDA tensors in
    the plugin's place, from the operator's folder of that name.
    """

    def __init__(self, name: str, module: str, operator: str = "", **accelerators: Takes) -> None:
        self.name, self.takes = name, {"cpu": Takes(), **accelerators}
        self.operator = operator or name.removeprefix("pk_").removeprefix("private_")
        _declared[self.operator] = self
        self.struct = argument_struct(Path(module).with_name("abi.h"), name)
        self._fields: dict[str, tuple[Any, int]] = {
            field: (kind, getattr(self.struct, field).offset)
            for field, kind, *_ in self.struct._fields_
        }
        #: Its first tensor, whose dtype chooses among the kernels.
        self._leading = next(name for name, (kind, _) in self._fields.items() if kind is TensorView)

    def backend(self, device: torch.device) -> Backend:
        """The one that a call on this device goes to."""
        return backend_for(device, in_triton="triton" in self.takes)

    def refusal(self, backend: str, **call: object) -> str | None:
        """Why the backend of this name refuses a call with this dtype and these sizes, if so."""
        if backend not in self.takes:
            return f"{self.operator} has no {backend} kernel; it runs on {' and '.join(self.takes)}"
        return self.takes[backend].refusal(**call)

    def absence(self, backend: Backend) -> str | None:
        """Why this library lacks the entry point, if it does."""
        if backend.has(self.name):
            return None
        command = f": pip install -U {backend.project}" if backend.project else ""
        outdated = f"this plugin lacks the operator {self.operator}; upgrade it{command}"
        return self.refusal(backend.name) or outdated

    def __call__(self, device: torch.device, rows: Sequence[str] = (), **fields: Any) -> None:
        """Run it with these fields of its struct. One that is None or left out is zero.

        Indices are uploaded, and the tensors named in `rows` are copied if their layout needs that.
        """
        backend = self.backend(device)
        if reason := self.absence(backend):
            raise ValueError(f"{backend.name} backend: {reason}")
        is_trusted = not backend.checks_first_use or first_use.require_right(
            self, device, fields[self._leading].dtype
        )
        args = self.struct(ctypes.sizeof(self.struct))
        for field, value in fields.items():
            kind, offset = self._fields[field]
            if value is None:
                continue
            if kind is TensorView:
                if field in rows:
                    fields[field] = backend.readable(value)
                elif not value.is_floating_point():
                    fields[field] = indices.on_device(value, device)
                describe(fields[field], args, offset)
            elif isinstance(value, list):
                setattr(args, field, (kind._type_ * len(value))(*value))
            else:
                setattr(args, field, value)
                if f"{field}_is_set" in self._fields and backend.abi_version >= FLAGS_SINCE:
                    setattr(args, f"{field}_is_set", True)
        backend.run(self.name, args, device)
        # A recording would be replayed whatever a later verdict says.
        if is_trusted:
            replay.note_launch(backend, device, self.name, args, fields)


@cache
def entry_points() -> dict[str, EntryPoint]:
    """Those of every folder, by operator."""
    of_each_operator("native")
    return dict(sorted(_declared.items()))
