"""How one of our kernels is counted. It does not run.

Its Python does, up to the call into the backend. That call takes the launches below, and moves
each of its tensors once. A workspace, and whatever a kernel reads twice, are not counted: the same
holds for torch's kernels and the libraries'. ci/gates/cuda measures those in the emulator, and
with them the bytes of a packed matrix: here that target shows only that the model calls the kernel.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from prefillkit.models import backends
from prefillkit.ops.runtime.library import selection
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.pytorch import indices
from prefillkit.ops.runtime.pytorch.entry_point import EntryPoint, entry_points

from . import traffic
from .counter import Counter

#: The most that a call takes on any accelerator, at the gate's sizes.
LAUNCHES = {
    "causal_conv1d_qkv": 1,
    "chunk_gated_delta_rule": 4,
    "gated_delta_rule_update": 1,
    "gated_norm": 1,
    "hyper_collapse": 2,
    "hyper_expand": 1,
    "index_topk": 2,
    "linear": 1,
    "routed_experts": 4,
    "sparse_attention": 2,
}


class _Declared(Backend):
    """It has the entry points that are declared for the backend of this name."""

    def __init__(self, name: str) -> None:
        self.name, self.project, self.abi_version, self.calls = name, None, 0, 0
        self._entries = {each.name for each in entry_points().values() if name in each.takes}

    def has(self, entry: str) -> bool:
        return entry in self._entries

    def run(self, entry: str, args: object, device: torch.device) -> None:
        self.calls += 1


@contextmanager
def declared(backend: str, counter: Counter) -> Iterator[None]:
    call, plugin, triton = EntryPoint.__call__, _Declared(backend), _Declared("triton")

    def counted(entry: Any, device: torch.device, rows: Sequence[str] = (), **fields: Any) -> None:
        call(entry, device, rows, **fields)
        counter.note(LAUNCHES[entry.operator], traffic.of_our_kernel(fields))

    def upload(table: Any, device: torch.device) -> Any:
        return None if table is None else table.to(device, non_blocking=True)

    with (
        mock.patch.object(EntryPoint, "__call__", counted),
        mock.patch.object(indices, "on_device", upload),
        mock.patch.multiple(selection, load_backend=lambda _: plugin, load_triton=lambda: triton),
        mock.patch.object(backends, "_refusal", backends._refusal.__wrapped__),
    ):
        yield
