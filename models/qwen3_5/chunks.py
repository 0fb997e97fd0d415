"""How much of a long prompt this family runs at a time on the CPU."""

from ...ops.runtime.library import amx
from ..patching.call import Call
from ..patching.tracing import is_opaque

#: A chunk's tokens on a rank, in all rows of the batch. With fewer, the matmuls slow down. With
#: more, activations outgrow L3 and what malloc keeps, and each layer faults its pages in again.
#: torch's matmul on AMX packs a weight for each call, and is so quick that it needs more to pay.
_TOKENS = 4096 if amx.torch_is_faster_in_bf16() else 1024
#: Each chunk reads every expert's weights, so each expert should get this many of its tokens.
_TOKENS_AN_EXPERT = 192
#: Each chunk also reads and writes every row's states.
_LEAST_COLUMNS = 256
#: The delta rule's own chunks then fall where they do in the whole prompt.
_MULTIPLE = 64


def chunk_size(call: Call, ranks: int = 1) -> int | None:
    """Chunks are about equal. None if the prompt is short, or not on the CPU."""
    (batch, length), tokens = call.tokens.shape[:2], _TOKENS
    if not call.tokens.is_cpu or is_opaque(call.tokens) or length <= _LEAST_COLUMNS:
        return None
    if experts := getattr(call.config, "num_experts", 0):
        tokens = max(tokens, _TOKENS_AN_EXPERT * experts // call.config.num_experts_per_tok)
    count = -(-length // (max(tokens // batch, _LEAST_COLUMNS) * ranks))
    return -(-length // (count * _MULTIPLE)) * _MULTIPLE if count > 1 else None
