"""The sparse attention's registered operator, and its call into the C ABI."""

from torch import Tensor

from ..runtime.library.limits import HALVES, Takes
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.indices import check_ranges, check_rows
from ..runtime.pytorch.registration import register
from ..runtime.pytorch.replay import on_every_call

ENTRY = EntryPoint("pk_sparse_attention", __file__, cuda=Takes(HALVES, D=range(8, 513, 8)))


def _kernel(
    q: Tensor,
    kv: Tensor,
    window: Tensor,
    sinks: Tensor,
    scale: float,
    entries: Tensor | None,
    indices: Tensor | None,
    entry_range: Tensor | None,
    kv_valid: Tensor | None,
) -> Tensor:
    fields = dict(locals())
    on_every_call(check_ranges, "window", window, kv.shape[0])
    if entries is not None:
        on_every_call(check_rows, "indices", indices, entries.shape[0], "entries")
        on_every_call(check_ranges, "entry_range", entry_range, entries.shape[0])
    ENTRY(q.device, rows=("q", "kv", "entries"), out=(out := q.new_empty(q.shape)), **fields)
    return out


sparse_attention = register("_sparse_attention", _kernel)
