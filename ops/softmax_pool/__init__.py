"""The pooling in DeepSeek-V4's compressor. Private to the models; CPU only."""

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference


@replayed
def softmax_pool(groups: Tensor, bias: Tensor, opens: Tensor) -> Tensor:
    """[B, G, D]: each channel of a group's rows, weighted by the softmax of its gates plus bias.

    Args:
        groups: [B, G, W, 2P], a row's values and then its gates. Either W = rate and P = D, or
            both are twice that: then the first `rate` rows give their first D channels, and the
            others their last D.
        bias: [rate, P].
        opens: [B, G] bool, True for a sequence's first group, which has only its last `rate` rows.
    """
    return native.softmax_pool(groups, bias, opens)
