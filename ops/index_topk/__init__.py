"""DeepSeek-V4's indexer: which compressed entries each query attends to."""

from torch import Tensor

from ..runtime.pytorch import checks
from ..runtime.pytorch.checks import ANY_FLOATS, FLOATS, Indices
from ..runtime.pytorch.replay import replayed
from . import native

_MAX_HEAD_SIZE = 512


@replayed
def index_topk(q: Tensor, keys: Tensor, weights: Tensor, key_range: Indices, k: int) -> Tensor:
    """Each query's k best keys, by `sum(weights[h] * relu(q[h] @ key))` over its heads.

    Args:
        q: [T, H, D].
        keys: [E, D] in q's dtype.
        weights: [T, H].
        key_range: [T, 2] the rows that each query chooses among. A range leaves out its end.

    Returns:
        [T, k] int32 rows of `keys` in ascending order, then -1s. Ties go to the lower row.
    """
    checks.check_tensor("q", q, FLOATS, None, ("T", "H", "D"))
    device, (queries, heads, size) = q.device, q.shape
    if not 1 <= size <= _MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {size}, expected 1 to {_MAX_HEAD_SIZE}")
    checks.check_tensor("keys", keys, (q.dtype,), device, ("E", size))
    checks.check_tensor("weights", weights, ANY_FLOATS, device, (queries, heads))
    checks.check_int("k", k, 0)
    checks.check_most("k", k, checks.MOST_ENTRIES)
    ranges = checks.as_indices("key_range", key_range, device, (queries, 2), per_query=True)
    if ranges is None:
        raise TypeError("key_range is None, expected a tensor or a list")
    return native.index_topk(
        q=q, keys=keys, weights=checks.narrowed(weights), key_range=ranges, k=k
    )
