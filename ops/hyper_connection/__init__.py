"""DeepSeek-V4's hyper-connections, before a block and after it. Private to the models."""

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference

MOST_STREAMS = 8


@replayed
def hyper_collapse(
    streams: Tensor,
    projection: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    norm_eps: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The gated sum of [T, N, D] streams, and in fp32 [T, N + N * N]: post and then comb.

    The projection is [N + N + N * N, N * D]. With only N rows, there is no post or comb.
    """
    return native.hyper_collapse(streams, projection, base, scale, iterations, norm_eps, eps)


@replayed
def hyper_expand(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next streams: [T, N] post times a [T, D] update, plus [T, N, N] comb.mT @ streams."""
    return native.hyper_expand(streams, update, post, comb)
