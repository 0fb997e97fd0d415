"""Which rank computes which rows of a prefill. Any engine can use this; it needs only torch."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ..models.plain_values import check_choice, check_count
from ..ops.runtime.pytorch.gradients import wanted
from .checksums import contents
from .collectives import all_gather_uneven
from .host_and_device import upload
from .replica import Fields, operator_call, outside_graphs

SPLITS = ("contiguous", "zigzag")

# A plan holds 8 bytes for each token of the batch, and several tables of pieces.
MAX_TOKENS, MAX_PIECES, MAX_CP_SIZE = 2**27, 2**24, 2**16


@dataclass(frozen=True, eq=False)
class PrefillPlan:
    """One rank's share of a packed batch. A global row is a token's place in that batch.

    A rank owns one piece of each sequence, or two with the zigzag split. Pieces may be empty.

    Attributes:
        rows: the global rows that this rank owns, in order.
        q_lens: each local piece's number of rows.
        kv_lens: how many tokens each local piece sees: the prefix, and the new ones up to its end.
        seq_ids: each local piece's sequence.
        restore: each global row's place among all ranks' rows, concatenated in rank order.
        piece_lens: [N, pieces] the rows in every piece of every sequence, whoever owns it.
        rows_per_rank: how many rows each rank owns.
    """

    rows: Tensor
    q_lens: Tensor
    kv_lens: Tensor
    seq_ids: Tensor
    restore: Tensor
    piece_lens: Tensor
    rows_per_rank: tuple[int, ...]
    cp_rank: int
    split: str
    _prefix_lens: Tensor | None = field(default=None, repr=False)

    def shard(self, hidden: Tensor, dim: int = 0) -> Tensor:
        """This rank's rows of a tensor that has every global row along `dim`."""
        _check_rows("hidden", hidden, dim, len(self.restore))
        return hidden.index_select(dim, upload(self.rows, hidden.device))

    @outside_graphs
    def gather(self, local: Tensor, group: ProcessGroup | None, dim: int = 0) -> Tensor:
        """All ranks' rows in global order. Every rank of the CP group must call this.

        As in torch.distributed, a `group` of None is the default one. If `local` requires grad, it
        must on every rank, and each rank's rows get the sum of all ranks' gradients.
        """
        needs_gradients = isinstance(local, Tensor) and wanted(local)
        options = {"whether local requires grad": needs_gradients}
        with joint_call("plan.gather", self, group, options):
            _check_rows("local", local, dim, len(self.rows))
            if group is None and len(self.rows_per_rank) == 1:
                return local
            parts = all_gather_uneven(local, self.rows_per_rank, checked_group(self, group), dim)
            return torch.cat(parts, dim).index_select(dim, upload(self.restore, local.device))

    @cached_property
    def _own_lens(self) -> list[int]:
        """`q_lens`, read from its device once for all layers."""
        return self.q_lens.tolist()

    @cached_property
    def _fields(self) -> Fields:
        """What is the same in every rank's plan."""
        return {
            "the plan's split": self.split,
            "the plan's q_lens": contents(self.piece_lens.sum(1)),
            "the plan's prefix_lens": _describe(self._prefix_lens),
        }


def plan_prefill(
    q_lens: Sequence[int] | Tensor,
    prefix_lens: Sequence[int] | Tensor,
    cp_size: int,
    cp_rank: int,
    split: str = "contiguous",
) -> PrefillPlan:
    """Split each sequence's new tokens over `cp_size` ranks.

    Args:
        q_lens: each sequence's number of new tokens. The plan's tensors go to its device.
        prefix_lens: each sequence's number of cached tokens.
        split: "contiguous" gives rank r the r-th of `cp_size` pieces. "zigzag" cuts twice as many
            and gives it the r-th from each end, which evens out causal attention.
    """
    check_count("cp_size", cp_size, maximum=MAX_CP_SIZE)
    check_count("cp_rank", cp_rank, minimum=0)
    if cp_rank >= cp_size:
        raise ValueError(f"cp_rank is {cp_rank}, expected less than cp_size = {cp_size}")
    check_choice("split", split, SPLITS)
    owned = torch.tensor(pieces_by_rank(cp_size, split), device="cpu")  # [rank, piece of the rank]
    sequences = MAX_PIECES // owned.numel()
    lengths = _as_lengths("q_lens", q_lens, sequences, MAX_TOKENS)
    prefixes = _as_lengths("prefix_lens", prefix_lens, sequences, 2**62)
    if (total := int(lengths.sum())) > MAX_TOKENS:
        raise ValueError(f"q_lens adds up to {total}, expected at most {MAX_TOKENS} tokens")
    if len(prefixes) != len(lengths):
        raise ValueError(
            f"prefix_lens has {len(prefixes)} entries, expected {len(lengths)} as in q_lens"
        )

    bounds = cut(lengths, owned.numel())
    sizes = bounds.diff(dim=1)  # [sequence, piece]

    # Gathered rows run by rank, then sequence, then piece.
    sizes_by_rank = sizes[:, owned].transpose(0, 1)
    gathered_starts = torch.empty_like(sizes)
    gathered_starts[:, owned] = _starts(sizes_by_rank).transpose(0, 1)

    mine = owned[cp_rank]
    device = q_lens.device if isinstance(q_lens, Tensor) else torch.device("cpu")
    return PrefillPlan(
        rows=ranges(_starts(sizes)[:, mine], sizes[:, mine]).to(device),
        q_lens=sizes[:, mine].flatten().to(device),
        kv_lens=(prefixes[:, None] + bounds[:, mine + 1]).flatten().to(device),
        seq_ids=torch.arange(len(lengths), device=device).repeat_interleave(len(mine)),
        restore=ranges(gathered_starts, sizes).to(device),
        piece_lens=sizes.to(device),
        rows_per_rank=tuple(sizes_by_rank.sum((1, 2)).tolist()),
        cp_rank=cp_rank,
        split=split,
        _prefix_lens=prefixes.clone(),
    )


def pieces_by_rank(cp_size: int, split: str) -> list[list[int]]:
    """The pieces of a sequence that each rank owns."""
    if split == "zigzag":
        return [[rank, 2 * cp_size - 1 - rank] for rank in range(cp_size)]
    return [[rank] for rank in range(cp_size)]


def cut(lengths: Tensor, pieces: int) -> Tensor:
    """The [N, pieces + 1] bounds of each sequence's pieces. Trailing ones may be short or empty."""
    piece_size = (lengths[:, None] + pieces - 1) // pieces
    return torch.minimum(piece_size * torch.arange(pieces + 1, device="cpu"), lengths[:, None])


def bounds_of(lengths: Tensor) -> Tensor:
    """cu_seqlens for the operators. They upload it without waiting, if it is on the host."""
    return F.pad(lengths.cumsum(0), (1, 0))


def checked_group(plan: PrefillPlan, group: ProcessGroup | None) -> ProcessGroup:
    """The group, provided that this process has the place in it that the plan was made for."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise TypeError(f'group is {type(group).__name__}, expected mesh.get_group("cp")')
    if (group.rank(), group.size()) != (plan.cp_rank, len(plan.rows_per_rank)):
        raise ValueError(
            f"this process is rank {group.rank()} of {group.size()} in group, "
            f"but the plan is for rank {plan.cp_rank} of {len(plan.rows_per_rank)}"
        )
    return group


def joint_call(
    name: str, plan: PrefillPlan, group: ProcessGroup | None, shared: Mapping[str, object]
) -> AbstractContextManager[None]:
    """An operator's call, whose ranks must have the same plan and `shared` arguments."""
    group = dist.group.WORLD if group is None else group
    if len(plan.rows_per_rank) == 1 or not isinstance(group, ProcessGroup):
        return nullcontext()

    def describe() -> Fields:
        checked_group(plan, group)
        return {**plan._fields, **{key: _describe(value) for key, value in shared.items()}}

    return operator_call(name, group, describe)


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return str(value)
    # Reading an accelerator's values would wait for it.
    return contents(value) if value.is_cpu else f"{tuple(value.shape)} {value.dtype}"


def _starts(sizes: Tensor) -> Tensor:
    """Where each range starts, if they are laid end to end in row-major order."""
    return sizes.flatten().cumsum(0).view(sizes.shape) - sizes


def ranges(starts: Tensor, sizes: Tensor) -> Tensor:
    """The concatenation of every `arange(start, start + size)`."""
    offsets = _starts(sizes).flatten()
    shifts = starts.flatten() - offsets
    # A running sum of ones, with a jump where each range begins, writes the result only once.
    steps = offsets.new_ones(int(sizes.sum()) + 1)
    steps[0] = 0
    steps.index_add_(0, offsets, shifts.diff(prepend=shifts.new_zeros(1)))
    return steps.cumsum_(0)[:-1]


def _as_lengths(name: str, values: Sequence[int] | Tensor, most: int, longest: int) -> Tensor:
    if (count := _count(values)) > most:
        raise ValueError(
            f"{name} has {count} entries, expected at most {most}: {MAX_PIECES} pieces in all"
        )
    try:
        lengths = torch.as_tensor(values, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name} is not a list or tensor of integers: {error}") from error
    if lengths.ndim != 1:
        raise ValueError(f"{name} has shape {tuple(lengths.shape)}, expected one dimension")
    if len(lengths) and lengths.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} holds {lengths.dtype}, expected int32 or int64")
    if (lengths < 0).any():
        raise ValueError(f"{name} holds {int(lengths.min())}, expected no negative length")
    if len(lengths) and int(lengths.max()) > longest:
        raise ValueError(f"{name} holds {int(lengths.max())}, expected at most {longest}")
    return lengths.long()


def _count(values: Sequence[int] | Tensor) -> int:
    """Without converting them, since a range or an expanded tensor can be of any length."""
    try:
        return len(values)
    except TypeError:
        return 0


def _check_rows(name: str, tensor: Tensor, dim: int, rows: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {type(tensor).__name__}, expected a tensor")
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != rows:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, expected {rows} rows in dimension {dim}"
        )
