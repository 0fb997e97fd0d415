"""Checks on types, shapes and devices. They read no values, so torch.compile traces them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..library.limits import FLOATS as FLOATS
from ..torch_private import in_forward_mode
from .replay import note_constant

#: For small arguments, which `narrowed` converts if it must.
ANY_FLOATS = (*FLOATS, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
#: The host reads the entries of an index argument, and an expanded tensor can have any number.
MOST_ENTRIES = 2**24
NO_BACKWARD = "this operator is forward-only; call it under torch.no_grad() or detach the input"

Indices = Tensor | Sequence[int] | Sequence[Sequence[int]]
Flags = bool | Tensor | Sequence[bool]
#: Each axis is a required size, or the name of a free one.
Shape = tuple[int | str, ...]


def check_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype}, expected {' or '.join(map(str, allowed))}")


def check_shape(name: str, tensor: Tensor, *shapes: Shape) -> None:
    actual = tensor.shape
    for shape in shapes:
        if len(shape) == len(actual):
            for size, expected in zip(actual, shape, strict=True):
                if not isinstance(expected, str) and size != expected:
                    break
            else:
                return
    wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise ValueError(f"{name} has shape {list(actual)}, expected {wanted}")


def check_tensor(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
    *shapes: Shape,
) -> None:
    """`check_input`, for an argument that gets no gradient."""
    check_input(name, tensor, dtypes, device, *shapes)
    refuse_gradients(NO_BACKWARD, **{name: tensor})


def refuse_gradients(reason: str, /, **arguments: object) -> None:
    if torch.is_grad_enabled():
        for name, value in arguments.items():
            if isinstance(value, Tensor) and value.requires_grad:
                raise ValueError(f"{name} requires grad, but {reason}")


def check_input(
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
    *shapes: Shape,
) -> None:
    """Check a tensor against its allowed dtypes, the call's device, and any one of `shapes`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {type(tensor).__name__}, expected a tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested, expected a dense tensor")
    check_dtype(name, tensor.dtype, dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected {device} like the other inputs")
    check_shape(name, tensor, *shapes)
    if in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise ValueError(f"{name} has a tangent, but there is no forward mode; detach it")


def in_place_reason(instead: str) -> str:
    return (
        "a call that updates a pool in place is forward-only; "
        f"pass {instead} instead of a pool, or call it under torch.no_grad()"
    )


def check_pool(name: str, pool: Tensor, device: torch.device, shape: Shape) -> None:
    check_input(name, pool, FLOATS, device, shape)
    refuse_gradients(in_place_reason("initial_state or initial_states"), **{name: pool})
    for size, stride in zip(pool.shape, pool.stride(), strict=True):
        if stride == 0 and size > 1 and pool.numel():
            raise ValueError(
                f"{name} has strides {pool.stride()}, so its elements share memory; "
                "expected a tensor that can be written in place"
            )


def check_int(name: str, value: object, least: int = -(2**63)) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} is {type(value).__name__}, expected an int")
    if not least <= value < 2**63:
        raise ValueError(f"{name} is {value}, expected a 64-bit int of at least {least}")


def check_most(what: str, size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"{what} is {size}, expected at most {most}")


def check_entries(name: str, indices: Tensor) -> None:
    # Rows without columns are read too.
    check_most(f"the size of {name}", max(indices.numel(), indices.shape[0]), MOST_ENTRIES)


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, expected True or False")


def narrowed(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in FLOATS else tensor.float()


def as_scale(scale: float | None, head_size: int) -> float:
    if scale is None:
        return float(head_size**-0.5)
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"scale is {type(scale).__name__}, expected a number or None")
    return float(scale)


def refuse_without(needed: str, **dependents: object) -> None:
    """Refuse arguments that mean nothing because `needed` is absent."""
    for name, value in dependents.items():
        if value is not None:
            raise ValueError(f"{name} was given, but it needs {needed}")


def as_indices(
    name: str,
    given: Indices | None,
    device: torch.device,
    *shapes: Shape,
    dtypes: Sequence[torch.dtype] = (torch.int32, torch.int64),
    per_query: bool = False,
) -> Tensor | None:
    """An index argument as a tensor, on the call's device or on the CPU.

    One with a row `per_query` is checked by torch and not as a list, so only each axis is limited.
    """
    if given is None:
        return None
    if isinstance(given, list | tuple):
        try:
            given = torch.tensor(given, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"{name} is not a list of integers: {error}") from None
        if given.numel() == 0:
            # An empty list says nothing of its dtype, or of its further axes.
            rest = (0 if isinstance(size, str) else size for size in shapes[0][given.ndim :])
            given = given.new_empty((*given.shape, *rest), dtype=dtypes[-1])
        if not torch.compiler.is_compiling():
            note_constant(given)
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is {type(given).__name__}, expected a tensor or a list")
    check_tensor(name, given, dtypes, None if given.is_cpu else device, *shapes)
    if per_query:
        for size in given.shape:
            check_most(f"an axis of {name}", size, MOST_ENTRIES)
    else:
        check_entries(name, given)
    return given


def as_sequences(
    cu_seqlens: Indices | None, batch: int, device: torch.device, name: str = "cu_seqlens"
) -> tuple[Tensor | None, int]:
    """`cu_seqlens` as a tensor, and the number of sequences."""
    bounds = as_indices(name, cu_seqlens, device, ("N + 1",))
    if bounds is None:
        check_most("the batch size", batch, MOST_ENTRIES)
        return None, batch
    if bounds.shape[0] == 0:
        raise ValueError(f"{name} is empty, expected N + 1 entries that start with 0")
    if batch != 1:
        raise ValueError(f"{name} came with a batch of {batch}, expected B = 1")
    return bounds, bounds.shape[0] - 1


def as_initial_flags(
    given: Flags | None, pool_name: str, sequences: int, device: torch.device
) -> tuple[Tensor | None, bool]:
    """`has_initial_state` as the ABI takes it: a tensor, or one value for all sequences."""
    if given is None:
        raise ValueError(f"has_initial_state is None, expected a bool or [N] with {pool_name}")
    if isinstance(given, bool):
        return None, given
    dtypes = (torch.bool, torch.int32, torch.int64)
    return as_indices("has_initial_state", given, device, (sequences,), dtypes=dtypes), False
