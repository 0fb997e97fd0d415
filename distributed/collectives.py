"""The few collectives that context parallelism needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..ops.runtime.pytorch.gradients import wanted
from .replica import check_in, naming_ranks, operator_call

_Collective = Callable[[Tensor, ProcessGroup], list[Tensor]]


def all_gather(local: Tensor, group: ProcessGroup, *, in_place: bool = False) -> list[Tensor]:
    """Every rank's tensor, in rank order. If one of them requires grad, all must.

    With `in_place`, this rank's is `local` itself, which the backend may write over with itself.
    """
    if group.size() == 1:
        return [local]
    if wanted(local):
        return list(_Gather.apply(local, group))
    local = local.contiguous()
    own = group.rank() if in_place else None
    gathered = [local if rank == own else torch.empty_like(local) for rank in range(group.size())]
    if local.numel():
        check_in(f"a gather of {tuple(local.shape)} {local.dtype}")
        with naming_ranks(group):
            dist.all_gather(gathered, local, group=group)
    return gathered


class _Gather(torch.autograd.Function):
    """A tensor's gradient is the sum of what each rank found for its copy."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: ProcessGroup) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(all_gather(local, group))

    @staticmethod
    def backward(ctx: Any, *d_copies: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        shares, one_each = torch.stack(d_copies), [1] * len(d_copies)
        if shares.numel():
            # Unlike a reduce-scatter, this sums 16-bit values in fp32, and in a fixed order.
            with operator_call("the backward pass of a gather", ctx.group, dict):
                shares = all_to_all(shares, one_each, one_each, ctx.group)
        return shares.sum(0), None


def refuse_second_derivative() -> None:
    """Call this in a backward pass. Only `create_graph=True` leaves grad mode on there."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "context parallelism has no second derivative, expected create_graph=False"
        )


def all_gather_uneven(
    local: Tensor, sizes: Sequence[int], group: ProcessGroup, dim: int
) -> list[Tensor]:
    """Every rank's tensor, where rank r's has `sizes[r]` rows along `dim`."""
    if missing := max(sizes) - local.shape[dim]:
        shape = list(local.shape)
        shape[dim] = missing
        local = torch.cat([local, local.new_zeros(shape)], dim)
    padded = all_gather(local, group)
    return [rows.narrow(dim, 0, size) for rows, size in zip(padded, sizes, strict=True)]


def broadcast(tensor: Tensor, group: ProcessGroup, source: int) -> None:
    """In place, from the group's rank `source`."""
    check_in(f"a broadcast of {tuple(tensor.shape)} {tensor.dtype} from {source}")
    with naming_ranks(group):
        dist.broadcast(tensor, group=group, group_src=source)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    """Send the next `sent[r]` rows to each rank r, and get `received[r]` from it."""
    output = rows.new_empty(sum(received), *rows.shape[1:])
    check_in(f"an all-to-all of rows of {tuple(rows.shape[1:])} {rows.dtype}")
    with naming_ranks(group):
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group=group)
    return output


def sum_in_decode(total: Tensor, group: ProcessGroup, of: str) -> None:
    """In place. This and the next make only calls that torch.compile can trace."""
    _exchange_in_decode(f"a sum over {of}", _all_reduce, total, group)


def gather_in_decode(local: Tensor, group: ProcessGroup, of: str) -> list[Tensor]:
    return _exchange_in_decode(f"the gather of {of}", _all_gather, local, group)


def _exchange_in_decode(
    name: str, collective: _Collective, tensor: Tensor, group: ProcessGroup
) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return collective(tensor, group)
    zeros = partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def run(values: Tensor) -> list[Tensor]:
        with naming_ranks(group):
            return collective(values, group)

    check_in(name, blank=lambda: run(zeros()))
    return run(tensor)


def _all_reduce(total: Tensor, group: ProcessGroup) -> list[Tensor]:
    dist.all_reduce(total, group=group)
    return [total]


def _all_gather(local: Tensor, group: ProcessGroup) -> list[Tensor]:
    gathered = [torch.empty_like(local) for _ in range(group.size())]
    dist.all_gather(gathered, local, group=group)
    return gathered
