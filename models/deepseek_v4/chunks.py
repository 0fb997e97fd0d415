"""How much of a long prompt DeepSeek-V4 runs at a time on the CPU."""

from ..patching.call import Call

#: The size of one copy of a chunk's streams on a rank: 1,024 tokens of V4-Flash in fp32. Smaller
#: chunks would leave each expert too few tokens.
_STREAM_BYTES = 64 << 20
_LEAST_COLUMNS = 128


def chunk_size(call: Call, ranks: int = 1) -> int | None:
    """None if the prompt is short, or not on the CPU."""
    config, tokens = call.config, call.tokens
    column_bytes = len(tokens) * config.hc_mult * config.hidden_size * call.decoder.dtype.itemsize
    size = max(_STREAM_BYTES // column_bytes, _LEAST_COLUMNS) * ranks
    return size if tokens.shape[1] > size and tokens.is_cpu else None
