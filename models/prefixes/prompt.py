"""One prompt with its images and videos, to be compared with others and run a piece at a time."""

import ctypes
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..plain_values import check_token_ids

#: Each kind's pixels and grids -> its number in `mm_token_type_ids`.
_MEDIA = {("pixel_values", "image_grid_thw"): 1, ("pixel_values_videos", "video_grid_thw"): 2}
_KINDS = "mm_token_type_ids"


@dataclass(frozen=True)
class _Picture:
    """An image or a video. The model takes all of its tokens in one call."""

    start: int
    end: int
    inputs: dict[str, Tensor]


class Prompt:
    def __init__(self, model: Any, ids: Tensor, inputs: dict[str, Any]) -> None:
        inputs = {name: value for name, value in inputs.items() if value is not None}
        _check(model, ids, inputs)
        self._ids, self._kinds = ids, inputs.get(_KINDS)
        self._pictures = list(_pictures(model, inputs))
        #: How many tokens the cache gets.
        self.length = ids.shape[1] - 1
        if any(each.end > self.length for each in self._pictures):
            raise ValueError("input_ids ends within an image or a video, expected text after it")
        #: The tokens, but for a digest at the start of each picture.
        self.marks = ids[0, :-1].to("cpu", torch.int64, copy=True)
        for each in self._pictures:
            self.marks[each.start] = _digest(*each.inputs.values())
        self._positions = torch.arange(ids.shape[1], device=ids.device)[None]
        #: How far the positions of later tokens are from their columns.
        self.rope_deltas = ids.new_zeros(1, 1).long()
        if self._pictures:
            grids = {grid: inputs.get(grid) for _, grid in _MEDIA}
            found = model.base_model.get_rope_index(ids, mm_token_type_ids=self._kinds, **grids)
            self._positions, self.rope_deltas = found

    def cut_before(self, column: int) -> int:
        """The last place up to this one that is within no picture."""
        return next(
            (each.start for each in self._pictures if each.start < column < each.end), column
        )

    def piece(self, start: int, end: int) -> dict[str, Tensor]:
        """The model's keywords for these columns."""
        columns, parts = slice(start, end), dict[str, list[Tensor]]()
        for each in self._pictures:
            for name, value in each.inputs.items() if start <= each.start < end else ():
                parts.setdefault(name, []).append(value)
        inputs = {name: torch.cat(values) for name, values in parts.items()}
        if self._kinds is not None and inputs:
            inputs[_KINDS] = self._kinds[:, columns]
        positions = self._positions[..., columns]
        return {"input_ids": self._ids[:, columns], "position_ids": positions, **inputs}


def _check(model: Any, ids: Tensor, inputs: dict[str, Any]) -> None:
    check_token_ids(ids, model)
    if len(ids) != 1:
        raise ValueError(f"input_ids has {len(ids)} rows, expected one")
    media = [name for names in _MEDIA for name in names]
    known = ("attention_mask", _KINDS, *(media if hasattr(model.base_model, "visual") else ()))
    if unknown := [name for name in inputs if name not in known]:
        raise TypeError(f"prefill got {', '.join(unknown)}, expected only {', '.join(known)}")
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is {type(value).__name__}, expected a tensor")
        if name not in media and value.shape != ids.shape:
            raise ValueError(f"{name} has shape {list(value.shape)}, expected {list(ids.shape)}")
    if "attention_mask" in inputs and not (inputs["attention_mask"] == 1).all():
        raise ValueError("attention_mask hides tokens, expected a prompt with no padding")


def _pictures(model: Any, inputs: dict[str, Tensor]) -> Iterator[_Picture]:
    for names, kind in _MEDIA.items():
        columns = (inputs[_KINDS][0] == kind).nonzero()[:, 0] if _KINDS in inputs else ()
        if not (len(columns) or any(name in inputs for name in names)):
            continue
        if missing := [name for name in (*names, _KINDS) if name not in inputs]:
            raise ValueError(f"a prompt with pictures came without {', '.join(missing)}")
        pixels, grids = (inputs[name] for name in names)
        patches, merged = grids.prod(1).tolist(), model.config.vision_config.spatial_merge_size**2
        if not len(pixels) == sum(patches) == len(columns) * merged:
            raise ValueError(f"{names[0]}, {names[1]} and {_KINDS} disagree on the pictures' sizes")
        own = torch.as_tensor(columns).split_with_sizes([count // merged for count in patches])
        for places, *values in zip(
            own, pixels.split_with_sizes(patches), grids[:, None], strict=True
        ):
            yield _Picture(
                int(places[0]), int(places[-1]) + 1, dict(zip(names, values, strict=True))
            )


def _digest(*tensors: Tensor) -> int:
    """Negative, so that it is no token."""
    digest = hashlib.sha256()
    for tensor in (each.detach().cpu().contiguous() for each in tensors):
        digest.update(repr((tensor.dtype, tensor.shape)).encode())
        digest.update((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)
