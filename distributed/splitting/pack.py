"""A batch that needs no cache, as one row of sequences without the padding between them.

The plan cuts each sequence into pieces. With "auto", short ones are dealt out whole instead, and
need no exchange. The row holds those first, by rank, and then the ones that are cut.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ...models.patching.call import Call
from ...models.patching.layout import Layout
from ..collectives import all_gather_uneven
from ..host_and_device import upload
from ..plan import bounds_of, plan_prefill, ranges
from .splits import choose_split, deal_short


class Delivery:
    """Gives this rank the `wanted` rows of a row that the ranks own in parts.

    Args:
        owners: [N] each row's rank.
        sent: [N] bool, the same on all ranks. It covers all that any wants of another.
    """

    def __init__(self, owners: Tensor, sent: Tensor, wanted: Tensor, group: ProcessGroup) -> None:
        own, travelling = owners == group.rank(), _where(sent)
        by_rank = travelling[owners[travelling].argsort(stable=True)]
        count, sources = int(own.sum()), torch.empty_like(owners)
        sources[by_rank] = torch.arange(count, count + len(by_rank), device="cpu")
        sources[own] = torch.arange(count, device="cpu")
        self._sizes: list[int] = owners[travelling].bincount(minlength=group.size()).tolist()
        self._given, self._sources, self._group = _where(sent[own]), sources[wanted], group

    def __call__(self, local: Tensor) -> Tensor:
        """From [1, own rows, ...]. Every rank of the group must call this."""
        if any(self._sizes):
            given = local.index_select(1, upload(self._given, local.device))
            local = torch.cat([local, *all_gather_uneven(given, self._sizes, self._group, 1)], 1)
        return local.index_select(1, upload(self._sources, local.device))


class Pack:
    """Its tables are on the host. Those of N entries have one for each token of the whole row.

    Attributes:
        plan: for the sequences that are cut.
        whole_lens: the lengths of the sequences that this rank has whole.
        bounds: cu_seqlens of those and of this rank's pieces.
        owners, offsets: [N] each token's rank, and its distance from its sequence's start.
        is_cut: [N] bool.
        own: this rank's tokens.
        valid: [N] bool, False for padding that was kept. None if there is none.
    """

    def __init__(self, layout: Layout, kept: Tensor, group: ProcessGroup, split: str) -> None:
        self.group, self._kept = group, kept.cpu()
        columns = _where(self._kept.flatten())
        numbers = columns // kept.shape[1]
        if layout.starts is not None:
            numbers = layout.numbers().cpu().flatten()[columns]
        lengths: list[int] = torch.unique_consecutive(numbers, return_counts=True)[1].tolist()
        whole, cut = deal_short(lengths, group.size(), split)
        cut_lens, place = [lengths[n] for n in cut], (group.size(), group.rank())
        split = choose_split(cut_lens, group.size(), split)
        self.plan = plan_prefill(cut_lens, [0] * len(cut), *place, split)

        # transformers cannot run on no rows, so such a rank gets a token whose result is dropped.
        for sequences, rows in zip(whole, self.plan.rows_per_rank, strict=True):
            sequences += [] if sequences or rows else [len(lengths)]
        sizes = _table([*lengths, 1])
        order = _table([n for sequences in (*whole, cut) for n in sequences])
        tokens = ranges(bounds_of(sizes)[order], sizes[order])
        self._columns = torch.cat([columns, columns[:1] if len(columns) else _table([0])])[tokens]
        self._by_column = tokens.argsort()[: len(columns)]

        whole_rows = _table([int(sizes[sequences].sum()) for sequences in whole])
        ranks = torch.arange(group.size(), device="cpu")
        cut_owners = ranks.repeat_interleave(_table(self.plan.rows_per_rank))[self.plan.restore]
        self.owners = torch.cat([ranks.repeat_interleave(whole_rows), cut_owners])
        self.offsets = ranges(torch.zeros_like(order), sizes[order])
        self.is_cut = torch.arange(len(tokens), device="cpu") >= whole_rows.sum()
        self.own = _where(self.owners == group.rank())
        self.whole_lens = sizes[whole[group.rank()]]
        self.bounds = bounds_of(torch.cat([self.whole_lens, self.plan.q_lens]))
        valid = None if layout.valid is None else layout.valid.cpu().flatten()[self._columns]
        self.valid = None if valid is None or valid.all() else valid

    def shard(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's row, of a tensor with the batch's tokens along `dim` and its rows before."""
        shape = list(whole.shape)
        shape[dim - 1] = len(self._kept)
        flat, dim = whole.expand(shape).flatten(dim - 1, dim), (dim - 1) % whole.ndim
        return flat.index_select(dim, upload(self._columns[self.own], whole.device)).unsqueeze(dim)

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's rows, laid out as the batch is. Padding that was dropped is zeros."""
        everything = torch.ones_like(self.is_cut)
        rows = Delivery(self.owners, everything, self._by_column, self.group)(local)[0]
        if not self._kept.all():
            columns = upload(self._columns[self._by_column], local.device)
            rows = rows.new_zeros(self._kept.numel(), *rows.shape[1:]).index_copy_(0, columns, rows)
        return torch.unflatten(rows, 0, self._kept.shape)

    def gather_last(self, local: Tensor, count: int) -> Tensor:
        return self.gather(local)[:, -count:] if count else self.gather(local)

    def with_earlier(self, count: int) -> tuple[Delivery, Tensor]:
        """Delivers this rank's rows, each after the `count` that precede it in its sequence.

        Also returns where this rank's own are among those.
        """
        sizes = self.plan.piece_lens.flatten()
        sent = self.is_cut.clone()
        sent[self.is_cut] = ranges(-sizes, sizes) >= -count
        known = sent.index_fill(0, self.own, True)
        return Delivery(self.owners, sent, _where(known), self.group), known.cumsum(0)[self.own] - 1


def kept_columns(call: Call, layout: Layout, scored: Tensor | None) -> Tensor:
    """[B, T] the tokens, and the padding whose results may be read.

    A loss reads the `scored` columns, such as the last one of left padding. Without labels, there
    is no telling what is read of a padded batch.
    """
    if layout.valid is None:
        return torch.ones(call.tokens.shape[:2], dtype=torch.bool, device=call.tokens.device)
    is_read = layout.starts is None if scored is None else scored.cpu()
    return layout.valid.cpu() | (~gaps(call, layout) & is_read)


def gaps(call: Call, layout: Layout) -> Tensor:
    """[B, T] on the host, True for padding between two tokens of a sequence."""
    batch, length = call.tokens.shape[:2]
    if layout.valid is None:
        return torch.zeros(batch, length, dtype=torch.bool, device="cpu")
    places = torch.arange(batch * length, device="cpu").view(batch, length)
    numbers = places // length if layout.starts is None else layout.numbers().cpu().long()
    tokens = (places * layout.valid.cpu()).flatten()
    lasts = torch.zeros_like(tokens).scatter_reduce_(0, numbers.flatten(), tokens, "amax")
    return layout.late_padding().cpu() & (places < lasts[numbers])


def _table(numbers: list[int] | tuple[int, ...]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu")


def _where(flags: Tensor) -> Tensor:
    return flags.nonzero()[:, 0]
