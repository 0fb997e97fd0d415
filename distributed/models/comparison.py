"""A call's arguments as short texts, which are the same on every rank if the arguments are."""

import zlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ...models.caches import is_recording
from ..replica import Fields

_LONGEST_TEXT = 80
# Elements that are copied to the CPU at a time.
_CHUNK = 2**20


def describe_call(
    given: Mapping[str, Any], tokens: object, cache: object, length: str, floats: bool = True
) -> Fields:
    """Every argument that is not None, after the sizes that most often explain a difference.

    Args:
        length: what to call the number of `tokens`.
        floats: whether floating-point values count. Those that ranks compute may differ slightly.
    """
    sizes = tokens.shape if isinstance(tokens, Tensor) else ()
    fields: dict[str, int | str | None] = dict(zip(("the batch size", length), sizes, strict=False))
    fields["the number of cached tokens"] = (
        int(cache.get_seq_length()) if isinstance(cache, Cache) else 0
    )
    for name, value in given.items():
        if value is not None:
            label = "the token ids (input_ids)" if name in ("input_ids", "inputs") else name
            fields[label] = describe(value, floats)
    return fields


def describe(value: Any, floats: bool = True) -> str:
    """Objects that hold code, such as logits processors, count by their names only."""
    if isinstance(value, Tensor):
        return _describe_tensor(value, floats)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, int | float | str):
        text = repr(value)
    elif isinstance(value, Cache):
        text = type(value).__name__ + (" that records its past" if records_past(value) else "")
    elif isinstance(value, Mapping):
        text = str(sorted(f"{key}: {describe(item, floats)}" for key, item in value.items()))
    elif isinstance(value, list | tuple):
        text = f"[{', '.join(describe(item, floats) for item in value)}]"
    elif is_dataclass(value):
        text = describe(vars(value), floats)
    else:
        text = getattr(value, "__qualname__", type(value).__qualname__)
    if len(text) > _LONGEST_TEXT:
        return f"{text[:_LONGEST_TEXT]}... with checksum {zlib.crc32(text.encode())}"
    return text


def records_past(cache: Cache) -> bool:
    return any(is_recording(cache, index) for index in range(len(cache.layers)))


def _describe_tensor(tensor: Tensor, floats: bool) -> str:
    is_float = tensor.is_floating_point()
    text = f"{tuple(tensor.shape)} {tensor.dtype if is_float else 'integers'}"
    if is_float and not floats:
        return text
    checksum, dtype = 0, torch.float64 if is_float else torch.long
    for part in torch.split(tensor.detach().flatten(), _CHUNK):
        checksum = zlib.crc32(part.cpu().to(dtype).numpy().tobytes(), checksum)
    return f"{text} with checksum {checksum}"
