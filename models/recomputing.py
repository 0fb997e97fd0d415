"""Keeping a cheap kernel's output out of what autograd saves.

The kernel has saved its inputs, and the next operation would save its output as well. Running the
kernel again in the backward pass costs one pass over memory. `torch.utils.checkpoint` cannot do
this: it would run that next operation again too, which is a matmul or the delta rule.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.runtime.torch_private import innermost_saving_hooks, takes_saving_hooks, version_of
from .patching.derivatives import is_plain_tensor

#: Gives a saved tensor back.
_Saved = Callable[[], Tensor]
_Save = Callable[[Tensor], _Saved]


def recomputing(
    output: Tensor, kernel: Callable[..., Tensor], *inputs: Tensor | None
) -> AbstractContextManager[None]:
    """Inside, autograd saves `inputs` in place of whatever shares `output`'s memory.

    `kernel(*inputs)` must make that memory again, laid out the same.
    """
    # The compiler chooses what to save. On an accelerator, offloading would copy the inputs twice.
    if not output.requires_grad or not output.is_cpu or torch.compiler.is_compiling():
        return nullcontext()
    # Only the innermost hooks run, so ours pass everything on to those that they hide.
    outer = innermost_saving_hooks(False)
    is_checkpointed = outer and getattr(outer[0], "__module__", "") == "torch.utils.checkpoint"
    if is_checkpointed or not takes_saving_hooks():
        return nullcontext()
    save = partial(_save_through, *outer) if outer else _save
    return _Hooks(output, _Recipe(kernel, inputs, save), save)


class _Hooks(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, output: Tensor, recipe: "_Recipe", save: _Save) -> None:
        # Setting `data` would give `output` other memory, under the same version.
        self._memory, self._content = output.untyped_storage(), (output.dtype, version_of(output))
        self._recipe, self._save = recipe, save

    def __enter__(self) -> None:
        super().__init__(self._pack, lambda saved: saved())
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        # The graph keeps `_pack`, and so this object.
        vars(self).clear()

    def _pack(self, tensor: Tensor) -> _Saved:
        is_output = (
            is_plain_tensor(tensor)
            and tensor.untyped_storage() is self._memory
            and (tensor.dtype, version_of(tensor)) == self._content
        )
        return self._recipe.save(tensor) if is_output else self._save(tensor)


class _Recipe:
    """Runs the kernel once in each backward pass, however many views of its output were saved."""

    def __init__(
        self, kernel: Callable[..., Tensor], inputs: tuple[Tensor | None, ...], save: _Save
    ) -> None:
        self._kernel, self._inputs, self._save = kernel, inputs, save
        self._saved: list[_Saved | None] = []
        self._views = 0
        #: The output, once for each view that has yet to be read.
        self._unread: list[Tensor] = []

    def save(self, view: Tensor) -> _Saved:
        if not self._views:
            self._saved = [None if t is None else self._save(t) for t in self._inputs]
            self._inputs = ()
        self._views += 1
        return partial(self._load, view.shape, view.stride(), view.storage_offset())

    def _load(self, *geometry: Any) -> Tensor:
        if not self._unread:
            inputs = [saved and saved() for saved in self._saved]
            with torch.no_grad():
                self._unread = [self._kernel(*inputs)] * self._views
        return self._unread.pop().as_strided(*geometry)


def _save_through(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor], tensor: Tensor
) -> _Saved:
    return partial(unpack, pack(tensor))


def _save(tensor: Tensor) -> _Saved:
    # An operation's own output would make a cycle. A weight is kept itself, as autograd keeps it.
    return partial(_unchanged, tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """autograd leaves this check out for tensors that go through hooks."""
    if version_of(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {list(tensor.shape)} that is needed for gradient computation "
            "has been modified by an inplace operation"
        )
    return tensor
