"""Counting what torch asks of meta tensors, which stand for an accelerator's.

A model reads some values on the host: those of masks, positions and routers' choices. So small
tensors of integers keep their values in CPU twins, and reading one counts as a sync. `topk` of
unknown scores spreads its choices evenly.
"""

import collections
import re
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from . import traffic

#: The host waits for these, or for the size of their result.
_WAITS = {"_local_scalar_dense", "bincount", "equal", "is_nonzero", "masked_select", "nonzero"}
_WAITS |= {"_unique2", "unique_consecutive"}
_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_MOST_KNOWN = 1 << 18
_MODELS = re.compile(r".*/((?:prefillkit|transformers)/(?!ops/runtime).*)")


@dataclass
class Counts:
    launches: int = 0
    syncs: int = 0
    moved: int = 0
    #: The most bytes that were held at once, of those allocated since counting began.
    peak: int = 0
    #: The launches and the syncs of each function, if they were asked for.
    places: collections.Counter[tuple[str, str]] | None = None


class Counter(TorchDispatchMode):
    """Each of torch's operators that is neither a view nor an allocation is one launch."""

    def __init__(self, has_fp8: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts, self._held, self._has_fp8 = Counts(), [0], has_fp8
        self._twins = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    def restart(self, with_places: bool = False) -> Counts:
        self.counts, self._held = Counts(places=collections.Counter() if with_places else None), [0]
        return self.counts

    def note(self, launches: int, moved: int) -> None:
        self.counts.launches += launches
        self.counts.moved += moved
        self._place("launches", launches)

    def _place(self, kind: str, count: int) -> None:
        if self.counts.places is not None:
            self.counts.places[kind, _caller()] += count

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        inputs, target = list(_tensors((args, kwargs))), kwargs.get("device")
        reads_device = any(each.is_meta for each in inputs)
        if not reads_device and (target is None or target.type != "meta"):
            return op(*args, **kwargs)
        if target is not None and target.type == "cpu" and name != "_to_copy":
            return op(*args, **kwargs)
        if not self._has_fp8 and any(t.is_floating_point() and t.itemsize == 1 for t in inputs):
            raise RuntimeError(f"{op} got FP8 or E8M0, which Atlas A2 and A3 lack")
        if _waits(op, name, args, kwargs):
            self.counts.syncs += 1
            self._place("syncs", 1)
            result = self._with_values(op, name, args, kwargs)
        else:
            result = _without_values(op, args, kwargs)
            if name not in _ALLOCATES:
                self._keep_values(op, name, args, kwargs, result)
        outputs = [each for each in _tensors(result) if each.is_meta]
        if name not in _ALLOCATES and (moved := traffic.of_torch(name, inputs, outputs)):
            self.note(1, moved)
        for output in () if op._schema.is_mutable else outputs:
            self._hold(output.untyped_storage())
        return result

    def _hold(self, memory: torch.UntypedStorage) -> None:
        held, size = self._held, memory.nbytes()
        held[0] += size
        self.counts.peak = max(self.counts.peak, held[0])
        weakref.finalize(memory, lambda: held.append(held.pop() - size)).atexit = False

    def _twin(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if (memory := tensor.untyped_storage()) not in self._twins:
            self._twins[memory] = torch.zeros(memory.nbytes(), dtype=torch.uint8).untyped_storage()
        place = int(tensor.storage_offset()), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._twins[memory], *place)

    def _are_known(self, *values: object) -> bool:
        return all(not t.is_meta or t.untyped_storage() in self._twins for t in _tensors(values))

    def _on_host(self, op: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._twin, (args, kwargs))
        return op(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))

    def _with_values(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("_to_copy", "copy_"):
            # A copy's size depends on no value, so unknown ones may as well be zeros.
            is_download = args[name == "copy_"].is_meta
        elif not self._are_known(args, kwargs):
            raise RuntimeError(f"the host waits for {op}, whose values meta tensors do not have")
        else:
            is_download = False
        result = self._on_host(op, args, kwargs)
        if op._schema.is_mutable:
            return args[0]
        return result if is_download else tree_map_only(Tensor, self._uploaded, result)

    def _uploaded(self, values: Tensor) -> Tensor:
        tensor = torch.empty_like(values, device="meta")
        self._twin(tensor).copy_(values)
        return tensor

    def _keep_values(self, op: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        outputs = list(_tensors(result))
        is_small = all(not t.is_floating_point() and t.numel() <= _MOST_KNOWN for t in outputs)
        if name == "topk" and outputs[1].numel() <= _MOST_KNOWN:
            spread = torch.arange(outputs[1].numel()) % args[0].shape[-1]
            self._twin(outputs[1]).copy_(spread.view(outputs[1].shape))
        elif (
            outputs
            and is_small
            and name != "histc"
            and self._are_known(args[name.startswith("new_") :], kwargs)
        ):
            if name.startswith("new_"):
                args = torch.empty(0, dtype=args[0].dtype), *args[1:]
            found = _tensors(self._on_host(op, args, kwargs))
            for output, values in () if op._schema.is_mutable else zip(outputs, found, strict=True):
                self._twin(output).copy_(values)
        elif op._schema.is_mutable:
            for output in outputs:
                self._twins.pop(output.untyped_storage(), None)


def _caller() -> str:
    """The innermost function of a model's, ours or transformers'."""
    for frame, _ in traceback.walk_stack(None):
        found = _MODELS.search(frame.f_code.co_filename)
        if found and not found[1].endswith("tracing.py"):
            return f"{found[1]}: {frame.f_code.co_name}"
    return "autograd"


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _waits(op: Any, name: str, args: Any, kwargs: Any) -> bool:
    """A copy from the host waits too, for the work that is queued, unless it is non-blocking."""
    if name == "_to_copy":
        target = kwargs.get("device") or args[0].device
        return (
            target != args[0].device
            and args[0].numel() > 0
            and (args[0].is_meta or not kwargs.get("non_blocking"))
        )
    if name == "copy_":
        is_upload = args[1].is_cpu and args[1].ndim > 0 and not any(args[2:])
        return bool(args[0].is_cpu or is_upload)
    if name in ("index", "index_put", "index_put_"):
        return any(each.dtype == torch.bool or each.is_cpu for each in _tensors(args[1]))
    is_ragged = op is torch.ops.aten.repeat_interleave.Tensor and not kwargs.get("output_size")
    return name in _WAITS or is_ragged


def _without_values(op: Any, args: Any, kwargs: Any) -> Any:
    """Many of torch's meta kernels are slow Python, so each kind of call runs once."""
    key, makers = _described((args, tuple(kwargs.items()))), _makers(op)
    if key in makers:
        return makers[key](args)
    result = op(*args, **kwargs)
    if not op._schema.is_mutable:
        makers[key] = _maker_of(result)
    elif result is args[0]:
        makers[key] = lambda args: args[0]
    return result


@cache
def _makers(op: object) -> dict[object, Callable[[Any], Any]]:
    return {}


def _described(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (
        tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)
    )


def _maker_of(result: Any) -> Callable[[Any], Any]:
    if isinstance(result, Tensor):
        shape, strides, dtype = result.shape, result.stride(), result.dtype
        return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if isinstance(result, list | tuple):
        kind, makers = type(result), list(map(_maker_of, result))
        return lambda args: kind([make(args) for make in makers])
    return lambda _: result
