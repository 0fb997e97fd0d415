"""Registration with torch.library. Schemas come from the kernels' annotations."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch

from .. import torch_private
from . import replay, written_views

_LIBRARY = torch.library.Library("prefillkit", "DEF")  # type: ignore[no-untyped-call]
_Kernel = TypeVar("_Kernel", bound=Callable[..., object])
_GEOMETRY = inspect.Parameter(
    "geometry", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=list[int] | None
)


def _like_first(**arguments: torch.Tensor) -> torch.Tensor:
    first = next(iter(arguments.values()))
    return first.new_empty(first.shape)


def register(
    name: str,
    kernel: _Kernel,
    fake: Callable[..., object] = _like_first,
    *,
    writes: Sequence[str] = (),
    without: Collection[str] = (),
) -> _Kernel:
    """Define `torch.ops.prefillkit.<name>`. One kernel serves all devices and picks the backend.

    Args:
        fake: allocates the results. It gets those of the kernel's arguments that it names, or with
            `**arguments` all. By default there is one result, like the first argument.
        writes: the arguments that the kernel changes in place.
        without: arguments that keep the kernel's defaults. Leaving out a pool gives a functional
            operator, which is the only kind that torch lets have an autograd rule.
    """
    mode: Any = torch_private.FunctionalTensorMode
    if writes and not isinstance(mode, type):
        # A graph could write to the wrong place. What stands for the missing class refuses it.
        fake = mode
    signature = inspect.signature(kernel)
    kept = [each for each in signature.parameters.values() if each.name not in without]
    names, fake_names = [each.name for each in kept], inspect.signature(fake).parameters
    wanted = names if "arguments" in fake_names else fake_names

    def compute(*values: Any) -> object:
        arguments = dict(zip(names, values, strict=True))
        results = kernel(**arguments)
        # torch counts only its own writes, and autograd relies on the count to notice stale values.
        written = [field for field in writes if arguments[field] is not None]
        for field in written:
            torch.autograd.graph.increment_version(arguments[field])
        replay.note_results(results, written)
        return results

    def run_on_views(*values: Any) -> object:
        arguments = dict(zip(names, values, strict=False))
        if len(values) > len(names):
            written_views.rebuild_views(arguments, writes, values[-1])
        return replayed(*arguments.values())

    def run_fake(*values: Any) -> object:
        return fake(**{n: v for n, v in zip(names, values, strict=False) if n in wanted})

    # The dispatcher drops trailing arguments that equal their defaults.
    parameters = [each.replace(default=each.empty) for each in kept]
    vars(compute)["__signature__"] = signature.replace(parameters=parameters)
    vars(run_on_views)["__signature__"] = signature.replace(parameters=[*parameters, _GEOMETRY])
    # Here too, because a compiled graph calls the operator and not the public function.
    replayed = replay.replayed(compute)
    run = run_on_views if writes else replayed
    schema = torch.library.infer_schema(run, mutates_args=writes, op_name=name)
    _LIBRARY.define(schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"prefillkit::{name}", run_fake, lib=_LIBRARY)
    operator = getattr(torch.ops.prefillkit, name).default
    if writes and fake is not mode:
        written_views.pass_bases(operator, names, writes, _LIBRARY)
    return cast(_Kernel, operator)
