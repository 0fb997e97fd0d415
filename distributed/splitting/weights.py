"""Checks that the ranks of a replica hold the same weights, without reading them at each call.

A rank keeps each tensor's checksum until torch counts a write to it, it is replaced, or a sample of
it changes. The sample is for the writes that torch does not count: those through `.data`, as when
PEFT merges an adapter, and those to a tensor that was made in inference mode.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...models.linear.experts import WholeExperts
from ...models.linear.int8 import Int8Experts
from ...models.linear.packed import PackedLinear
from ...models.rope import follows_length
from ...ops.runtime.torch_private import own_buffers, own_modules, own_parameters, version_of
from ..checksums import as_bytes, contents
from ..replica import RankMismatchError, Replica
from .obstacles import adapter_settings
from .shares import share_of

#: About this many values are sampled, besides all of each vector and one of each token's row.
_SAMPLED_VALUES = 1 << 18
_FEWEST_SAMPLES = 8
_EVERY_RANK = "every rank"
_ATTRIBUTE = "_prefillkit_ledger"

#: Who should hold it -> its name -> its contents, or None where this rank cannot know.
_Table = dict[str, dict[str, str | None]]
#: The prefix of a module's names, the module, and who should hold it.
_Held = tuple[str, nn.Module, str]


def require_same_weights(model: nn.Module, replica: Replica, *, in_decode: bool = False) -> None:
    """Raise on every rank unless all hold the same parameters, buffers and adapters.

    A decode step has no time for a sample, so `in_decode` trusts torch's count of writes.
    """
    ledger: _Ledger = vars(model).setdefault(_ATTRIBUTE, _Ledger())
    if in_decode and replica.holds_on_all("no weight was written", ledger.is_unchanged()):
        return
    # The second time, no kept checksum is trusted for the tensors that seemed to differ.
    for _ in range(2):
        differences = _differences(ledger.read(model, replica), replica)
        if not differences:
            return
        ledger.forget(differences)
    name, values = next(iter(differences.items()))
    more = f" and {len(differences) - 1} more" if len(differences) > 1 else ""
    raise RankMismatchError(
        f"ranks {list(values)} hold different weights, in {name}{more}: "
        f"they have [{', '.join(map(str, values.values()))}]"
    )


def _differences(table: _Table, replica: Replica) -> dict[str, dict[int, str | None]]:
    """For each name that ranks disagree on, what each of its holders has."""
    summary: _Table = {
        holders: {"": str(zlib.crc32(json.dumps(entries, sort_keys=True).encode()))}
        for holders, entries in table.items()
    }
    if not _compare(replica.collect("a comparison of the weights", summary)):
        return {}
    return _compare(replica.collect("a comparison of each weight", table))


def _compare(tables: Mapping[int, _Table]) -> dict[str, dict[int, str | None]]:
    differences = {}
    for holders in dict.fromkeys(key for table in tables.values() for key in table):
        by_rank = {rank: table[holders] for rank, table in tables.items() if holders in table}
        for name in dict.fromkeys(name for entries in by_rank.values() for name in entries):
            values = {rank: entries.get(name, "nothing") for rank, entries in by_rank.items()}
            if len(set(values.values()) - {None}) > 1:
                differences[name] = values
    return differences


@dataclass(frozen=True)
class _Entry:
    state: object
    contents: str


class _Ledger:
    """One rank's checksums of one model."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        # What a decode step looks at, and what that was when it was last read.
        self._watched: list[nn.Module] = []
        self._glance: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has other tensors."""
        return _Ledger, ()

    def is_unchanged(self) -> bool:
        return self._glance == self._take_glance()

    def forget(self, names: Mapping[str, object]) -> None:
        self._glance = None
        for name in names:
            self._entries.pop(name, None)

    def read(self, model: nn.Module, replica: Replica) -> _Table:
        own_share = f"TP rank {replica.tp.rank()}"
        table: _Table = {_EVERY_RANK: {}, own_share: {}}
        modules = [
            (prefix, module, holders)
            for prefix, module, holders in _modules(model, "", _EVERY_RANK, own_share)
            # Without CP, no other rank has the same share.
            if holders == _EVERY_RANK or replica.cp.size() > 1 or _origins(module)
        ]
        self._refresh(modules)
        for prefix, module, holders in modules:
            entries = table[holders]
            for name, setting in adapter_settings(module).items():
                entries[f"the adapters' {prefix}{name}"] = setting
            for name, tensor in _tensors(module, prefix):
                # With offloaded weights, a prefill is not split.
                entries[name] = None if tensor.is_meta else self._entries[name].contents
            # TP ranks can compare their shares only by what they were cut from, until they change.
            for name, (cut, whole) in _origins(module).items():
                origin = whole if entries.get(prefix + name) == cut else None
                table[_EVERY_RANK][f"{prefix}{name} before it was cut"] = origin
        self._watched = [m for _, m, holders in modules if holders == _EVERY_RANK and _has_state(m)]
        self._glance = self._take_glance()
        return table

    def _refresh(self, modules: Sequence[_Held]) -> None:
        tensors, steps = {}, {}
        for prefix, module, _ in modules:
            for name, tensor in _tensors(module, prefix):
                if not tensor.is_meta:
                    tensors[name], steps[name] = tensor, _longest_step(module, prefix, tensor)
        entries, samples = {}, _samples(tensors, steps)
        for name, tensor in tensors.items():
            state, entry = (_stamp(tensor), samples.get(name)), self._entries.get(name)
            if entry is None or entry.state != state:
                entry = _Entry(state, contents(tensor))
            entries[name] = entry
        self._entries = entries

    def _take_glance(self) -> object:
        return [
            (adapter_settings(module), [_stamp(tensor) for _, tensor in _tensors(module, "")])
            for module in self._watched
        ]


def _modules(module: nn.Module, prefix: str, holders: str, own_share: str) -> Iterator[_Held]:
    """Each module that another rank should hold too, and which ranks those are."""
    share = share_of(module)
    if share and share.is_unique:
        return
    yield prefix, module, own_share if share else holders
    holders = own_share if share and isinstance(module, WholeExperts | Int8Experts) else holders
    for name, child in own_modules(module).items():
        if child is not None:
            yield from _modules(child, f"{prefix}{name}.", holders, own_share)


def _origins(module: nn.Module) -> Mapping[str, tuple[str, str]]:
    return share.origins if (share := share_of(module)) else {}


def _has_state(module: nn.Module) -> bool:
    return bool(own_parameters(module) or own_buffers(module) or adapter_settings(module))


def _tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
        if tensor is not None and not _follows_the_length(module, name):
            yield from _plain_parts(prefix + name, tensor)


def _follows_the_length(module: nn.Module, name: str) -> bool:
    """Such a rope works its frequencies out again, from the original ones and the input."""
    return name.endswith("inv_freq") and "original" not in name and follows_length(module)


def _plain_parts(name: str, tensor: Any) -> Iterator[tuple[str, Tensor]]:
    """A quantized weight may only wrap the tensors that hold its values."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for part in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, part), Tensor):
            yield from _plain_parts(f"{name}.{part}", inner)


def _stamp(tensor: Tensor) -> object:
    writes = None if tensor.is_inference() else version_of(tensor)
    return id(tensor), tensor.data_ptr(), writes, tensor.dtype, tensor.shape, tensor.stride()


def _longest_step(module: nn.Module, prefix: str, tensor: Tensor) -> int | None:
    """From one value of a sample to the next, or None if torch's count of writes will do."""
    if isinstance(module, PackedLinear) and not tensor.is_inference():
        return None  # No other library knows these, and a model may have tens of thousands.
    if tensor.dim() < 2:
        return 1
    has_a_row_a_token = isinstance(module, nn.Embedding) or prefix == "lm_head."
    return tensor.shape[-1] - 1 if has_a_row_a_token else tensor.numel() // _FEWEST_SAMPLES


def _samples(tensors: Mapping[str, Tensor], steps: Mapping[str, int | None]) -> dict[str, int]:
    """A checksum of some values of each tensor. It takes one transfer from each device."""
    usual_step = sum(tensor.numel() for tensor in tensors.values()) // _SAMPLED_VALUES
    by_device: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if (longest := steps[name]) is not None:
            # An odd step does not keep to a few of the columns.
            step = max(min(usual_step, longest), 1) | 1
            by_device[tensor.device][name] = as_bytes(_in_memory_order(tensor)[::step])
    checksums = {}
    for samples in by_device.values():
        data, end = torch.cat(list(samples.values())).cpu().numpy().data, 0
        for name, sample in samples.items():
            start, end = end, end + len(sample)
            checksums[name] = zlib.crc32(data[start:end])
    return checksums


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Flat, without a copy of a transposed one."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.detach().flatten()
