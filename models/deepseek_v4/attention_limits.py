"""Whether a device runs attention on its kernel, or gathers the rows in plain torch."""

from torch import Tensor, nn

from ...ops.sparse_attention.native import ENTRY
from ..backends import refusal
from ..patching.stand_in import fallbacks_of
from . import selection


def has_attention_kernel(attention: nn.Module, queries: Tensor) -> bool:
    """Whether `ops.sparse_attention` takes these [..., D] queries."""
    if not queries.is_cuda:
        return selection.has_kernels(queries)
    if reason := refusal(queries.device, ENTRY, dtype=queries.dtype, D=queries.shape[-1]):
        message = f"prefillkit runs DeepSeek-V4's attention in plain torch because of {reason}"
        fallbacks_of(attention).tell(message)
    return not reason
