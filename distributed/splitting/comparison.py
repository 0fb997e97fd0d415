"""A call's arguments as short texts, which are the same on every rank if the arguments are."""

import zlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig

from ...models.caches import is_recording
from ..collectives import all_gather
from ..replica import Fields, RankMismatchError, Replica

_LONGEST_TEXT = 80
# Elements that are copied to the CPU at a time.
_CHUNK = 2**20
# Of each cached token's key. Another token moves them by about their own size.
_SAMPLED_CHANNELS, _LARGEST_ROUNDING = 8, 0.5
# Settings that change no result, or only through the weights.
_ABOUT_THE_CHECKPOINT = ("architectures", "dtype", "quantization_config", "transformers_version")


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


def describe_config(config: PreTrainedConfig, prefix: str = "config.") -> Fields:
    fields: dict[str, int | str | None] = {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            fields |= describe_config(value, f"{prefix}{name}.")
        elif not name.startswith("_") and name not in _ABOUT_THE_CHECKPOINT:
            fields[prefix + name] = describe(value)
    return fields


def require_like_caches(cache: Cache, replica: Replica) -> None:
    """Raise on every rank if CP ranks have cached different tokens, as far as a sample shows.

    Each rank computes a decoded token's keys by itself, so they may differ by rounding.
    """
    if replica.cp.size() == 1 or not cache.get_seq_length():
        return
    every_keys = (getattr(layer, "keys", None) for layer in cache.layers)
    keys = next((k for k in every_keys if isinstance(k, Tensor) and k.dim() == 4), None)
    sample = torch.zeros(0) if keys is None else keys.detach()[:, 0, :, :_SAMPLED_CHANNELS].float()
    first, *others = all_gather(sample.to(replica.device), replica.cp)
    limit = _LARGEST_ROUNDING * first.abs().sum() / first.count_nonzero().clamp_min(1)
    differs = any(bool(((other - first).abs() > limit).any()) for other in others)
    if not replica.holds_on_all("the caches are alike", not differs):
        raise RankMismatchError(
            "the ranks' caches hold different tokens, or come from different weights: discard "
            "them, and in a decode loop of your own give every rank the same tokens"
        )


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
