"""Where each tensor of a checkpoint lies, and reading its rows.

safetensors checks the files, but does not read them here. It either maps a shard, whose pages then
count as the process's memory, or reads a whole tensor for any slice of it.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .files import Files, read_json

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Stored:
    """A tensor in a shard, or one matrix of a stack there."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int

    def matrix(self, index: int) -> "Stored":
        offset = self.offset + index * self._row_bytes()
        return Stored(self.name, self.dtype, self.shape[1:], self.path, offset)

    def read(self, start: int, stop: int) -> Tensor:
        """These rows."""
        size = self._row_bytes()
        data = torch.empty((stop - start) * size, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + start * size)
            if file.readinto(data.numpy().data) != len(data):
                raise OSError(f"{self.path} is cut short: it ends within {self.name}")
        return data.view(self.dtype).view(stop - start, *self.shape[1:])

    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def stored_tensors(files: Files, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
    """The wanted tensors, by name. A shard that the index gives none of is never opened."""
    places = _index(files)
    shards = {SAFE_WEIGHTS_NAME} if places is None else set()
    shards.update(shard for name, shard in (places or {}).items() if is_wanted(name))
    tensors: dict[str, Stored] = {}
    for shard in sorted(shards):
        for name, tensor in _header(files.require(shard), is_wanted).items():
            if name not in tensors or (places or {}).get(name) == shard:
                tensors[name] = tensor
    return tensors


def _index(files: Files) -> dict[str, str] | None:
    """Each tensor's shard, or None if the checkpoint is one file."""
    path = files.find(SAFE_WEIGHTS_INDEX_NAME)
    if path is None:
        if files.find(SAFE_WEIGHTS_NAME) is None:
            raise FileNotFoundError(
                f"{files.name} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}; "
                "only safetensors checkpoints are read"
            )
        return None
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(s, str) for s in places.values()):
        raise ValueError(f"{path} has no weight_map from tensors to files")
    # Saving one file over a sharded checkpoint leaves its index behind.
    is_stale = SAFE_WEIGHTS_NAME not in places.values() and files.find(SAFE_WEIGHTS_NAME)
    return None if is_stale else places


def _header(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
    with path.open("rb") as file:
        try:
            with safe_open(path, framework="numpy"):
                pass
        except SafetensorError as error:
            raise OSError(
                f"{path} ({path.stat().st_size} bytes) is cut short, or is not a safetensors "
                f"file: download it again ({error})"
            ) from None
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name in filter(is_wanted, header):
        entry = header[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is {entry['dtype']}, expected one of {', '.join(_DTYPES)}")
        offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
        tensors[name] = Stored(name, _DTYPES[entry["dtype"]], tuple(entry["shape"]), path, offset)
    return tensors
