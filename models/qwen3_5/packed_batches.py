"""Making every layer of a decoder keep the same packed sequences apart.

Linear attention reads `cu_seq_lens_q` or `seq_idx`, and Qwen4's attention only the first. Other
attention reads neither: it looks for restarts in `position_ids`, and only in a call that has no
cache and no padding mask.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...ops.runtime.pytorch.checks import check_tensor
from ..caches import CACHE_KEYWORD
from ..packing import bounds_of

_INTEGERS = (torch.int32, torch.int64)
_CACHES = ("cache", "past_key_values")
_FLASH_LENGTHS = ("cu_seq_lens_k", "max_length_q", "max_length_k")


def is_marked(given: dict[str, Any]) -> bool:
    return given.get("cu_seq_lens_q") is not None or given.get("seq_idx") is not None


def warn_of_unmarked_packing(given: dict[str, Any]) -> None:
    """Collators give only `position_ids` by default, which is enough for other models."""
    positions = given.get("position_ids")
    if not isinstance(positions, Tensor) or given.get("attention_mask") is not None:
        return
    text = positions[0] if positions.ndim == 3 and len(positions) == 4 else positions
    if text.ndim == 2 and not text.is_meta and (text.diff() <= 0).any():
        warnings.warn(
            "position_ids restart, but linear attention lets the sequences run together, as in "
            "the stock model; expected seq_idx or cu_seq_lens_q too, which "
            "DataCollatorWithFlattening(return_seq_idx=True) gives",
            stacklevel=1,
        )


def complete_packing(config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a decoder's packed call, with all that they imply. Refuses a conflict."""
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if inputs is None:
        return given
    batch, length = inputs.shape[:2]
    bounds = _checked_bounds(given, batch, length, inputs.device)
    tokens = torch.arange(batch * length, dtype=bounds.dtype, device=bounds.device)
    # Tokens after the last bound only fill the row. They are one more sequence, and go unchecked.
    filler = (tokens >= bounds[-1]).view(batch, length)
    if torch.compiler.is_compiling():
        _require(~filler.any(), "cu_seq_lens_q does not rise to the number of tokens")
    elif filler.any():
        bounds = torch.cat([bounds, bounds.new_full((1,), batch * length)])
    numbers = torch.searchsorted(bounds[1:], tokens, right=True, out_int32=True).view(batch, length)
    places = (tokens.view(batch, length) - bounds[numbers]).long()
    _require((places[:, 0] == 0).all(), "cu_seq_lens_q has a sequence that runs past a row's end")
    if given.get("seq_idx") is not None:
        same = (given["seq_idx"].diff() != 0) == (places[:, 1:] == 0)
        _require((same | filler[:, 1:]).all(), "seq_idx and cu_seq_lens_q mark different sequences")
    if len(bounds) == batch + 1:
        # A sequence a row is an ordinary batch.
        return {k: v for k, v in given.items() if k not in ("cu_seq_lens_q", "seq_idx")}

    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        message = "packed sequences came with padding in attention_mask, expected none"
        _require((mask.bool() | filler).all(), message)
        mask = None
    # A mask of the caller's own says what attention may see, and flash attention takes the bounds.
    reads_positions = mask is None and "flash" not in (config._attn_implementation or "")
    if any(given.get(k) is not None for k in _CACHES) or (
        given.get("use_cache") and reads_positions
    ):
        raise ValueError(
            "packed sequences came with a cache, which holds one sequence a row; "
            f"expected use_cache=False and no {CACHE_KEYWORD}"
        )
    if given.get("use_cache") and not torch.compiler.is_compiling():
        warnings.warn("a call with packed sequences returns no cache", stacklevel=1)
    if getattr(config, "ple_layer_ids", None):
        raise ValueError("packed sequences came to a model with ple_layer_ids, which mixes them")
    if batch > 1 and getattr(config, "indexer_n_heads", None):
        raise ValueError(f"packed sequences came in {batch} rows; this model's indexer takes one")
    for each in mask.values() if isinstance(mask, Mapping) else [mask]:
        if isinstance(each, Tensor) and each.ndim == 4:
            _check_mask(each, numbers, filler)
    if reads_positions:
        if given.get("is_causal") is False or not getattr(config, "is_causal", True):
            raise ValueError("packed sequences came with is_causal=False, which ignores them")
        if positions is not None:
            _check_positions(positions, places, filler)
    implied = dict(zip(_FLASH_LENGTHS, (bounds, length, length), strict=True))
    implied |= {"position_ids": places, "seq_idx": numbers}
    return {
        **given,
        **{name: value for name, value in implied.items() if given.get(name) is None},
        **{"cu_seq_lens_q": bounds, "attention_mask": mask, "use_cache": False},
    }


def _checked_bounds(given: dict[str, Any], batch: int, length: int, device: torch.device) -> Tensor:
    bounds, numbers = given.get("cu_seq_lens_q"), given.get("seq_idx")
    if numbers is not None:
        check_tensor("seq_idx", numbers, _INTEGERS, device, (batch, length))
        if bounds is None:
            return bounds_of(numbers).int()
    bounds = torch.as_tensor(bounds, device=device)
    check_tensor("cu_seq_lens_q", bounds, _INTEGERS, device, ("N + 1",))
    message = "cu_seq_lens_q does not rise from 0 to at most the number of tokens"
    if len(bounds) < 2:
        raise ValueError(message)
    _require(
        (bounds[0] == 0) & (bounds[-1] <= batch * length) & (bounds.diff() >= 0).all(), message
    )
    return bounds.int()


def _check_mask(mask: Tensor, numbers: Tensor, filler: Tensor) -> None:
    # An additive mask hides a key with a number so low that its weight is zero.
    sees = mask if mask.dtype == torch.bool else mask > -1e3
    others = (numbers[:, :, None] != numbers[:, None]) & ~filler[:, :, None]
    _require(~(sees & others[:, None]).any(), "attention_mask lets packed sequences see each other")


def _check_positions(positions: Tensor, places: Tensor, filler: Tensor) -> None:
    # A multimodal model's are [4, B, T]: the text's, and three for the rotation.
    if positions.ndim == 3 and len(positions) != 4:
        raise ValueError(
            f"packed sequences came with position_ids of shape {tuple(positions.shape)}, "
            "expected [B, T] or [4, B, T]"
        )
    text = positions[0] if positions.ndim == 3 else positions
    same = (text.diff() != 1) == (places[:, 1:] == 0)
    _require(
        (same | filler[:, 1:]).all(), "position_ids do not restart where the packed sequences start"
    )


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
