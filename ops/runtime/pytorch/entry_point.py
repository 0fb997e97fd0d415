"""Calling one of an operator's C entry points."""

import ctypes
from pathlib import Path
from typing import Any

import torch

from ..library.abi import FLAGS_SINCE, TensorView, argument_struct, describe
from ..library.backend import Backend
from . import replay


class EntryPoint:
    """The entry point `name`, from the abi.h that lies beside the file `module`."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self.struct = argument_struct(Path(module).with_name("abi.h"), name)
        self._fields: dict[str, tuple[Any, int]] = {
            field: (kind, getattr(self.struct, field).offset)
            for field, kind, *_ in self.struct._fields_
        }

    def is_in(self, backend: Backend) -> bool:
        return hasattr(backend.library, self.name)

    def __call__(self, backend: Backend, device: torch.device, **fields: Any) -> None:
        """Run it with these fields of its struct. One that is None or left out is zero."""
        args = self.struct(ctypes.sizeof(self.struct))
        for field, value in fields.items():
            kind, offset = self._fields[field]
            if value is None:
                continue
            if kind is TensorView:
                describe(value, args, offset)
            elif isinstance(value, list):
                setattr(args, field, (kind._type_ * len(value))(*value))
            else:
                setattr(args, field, value)
                if f"{field}_is_set" in self._fields and backend.abi_version >= FLAGS_SINCE:
                    setattr(args, f"{field}_is_set", True)
        backend.run(self.name, args, device)
        replay.note_launch(backend, device, self.name, args, fields)
