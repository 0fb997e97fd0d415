"""flash-linear-attention and causal-conv1d, imitated at their best.

Each function is one launch each way, which moves its tensors once and saves only its inputs. The
real ones take more, so stock's counts are lower bounds.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from prefillkit.models import libraries

from .counter import Counter
from .traffic import size_of


@contextmanager
def imitated(counter: Counter, are_installed: bool) -> Iterator[None]:
    """For prefillkit, and for those of transformers' models that have been imported."""
    rule, convolve = partial(_delta_rule, counter), partial(_convolve, counter)
    library = SimpleNamespace(chunk_gated_delta_rule=rule, causal_conv1d_fn=convolve)
    library.__version__ = "0.6"
    functions: dict[str, Any] = {
        **dict.fromkeys(("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"), rule),
        **dict.fromkeys(("causal_conv1d_fn", "causal_conv1d_update"), convolve),
    }
    names = [name for name in sys.modules if name.startswith("transformers.models.qwen")]
    with ExitStack() as stack:
        found = library if are_installed else None
        stack.enter_context(mock.patch.object(libraries, "_imported", lambda _: found))
        for module in map(sys.modules.get, names if are_installed else ()):
            if functions.keys() <= vars(module).keys():
                stack.enter_context(mock.patch.multiple(module, **functions))
        yield


def _delta_rule(
    counter: Counter, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    bounds, wants_state = options.get("cu_seqlens"), options.get("output_final_state")
    count = len(q) if bounds is None else len(bounds) - 1

    def allocate() -> tuple[Tensor, ...]:
        shape = count * bool(wants_state), v.shape[2], q.shape[3], v.shape[3]
        return v.new_empty(v.shape), v.new_empty(shape, dtype=torch.float32)

    # As the library does.
    inputs = (each.contiguous() for each in (q, k, v, g, beta))
    output, state = _Launch.apply(counter, allocate, *inputs, options.get("initial_state"))
    return output, state if wants_state else None


def _convolve(counter: Counter, x: Tensor, *others: Any, **_: object) -> Any:
    return _Launch.apply(counter, lambda: (torch.empty_like(x),), x, *others)[0]


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counter: Counter, allocate: Callable[[], Any], *inputs: Any) -> Any:
        ctx.counter, outputs = counter, allocate()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        counter.note(1, size_of([*inputs, *outputs]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs = ctx.saved_tensors
        found = [None if each is None else torch.empty_like(each) for each in inputs]
        ctx.counter.note(1, size_of([*grads, *inputs, *found]))
        return None, None, *found
