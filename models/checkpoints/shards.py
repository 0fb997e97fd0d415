"""Where each tensor of a checkpoint lies, and reading its rows.

safetensors checks the files, but does not read them here. It either maps a shard, whose pages then
count as the process's memory, or reads a whole tensor for any slice of it.
"""

import json
import math
import re
import zlib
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
#: The embedding, or the output head, which is all that some checkpoints keep of a tied pair.
_VOCABULARY = re.compile(r"(model\.)?(language_model\.)?(embed|embed_tokens|lm_head)\.weight")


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
        return self._bytes(start, stop).view(self.dtype).view(stop - start, *self.shape[1:])

    def checksum(self, start: int, stop: int, seed: int) -> int:
        return zlib.crc32(self._bytes(start, stop).numpy().data, seed)

    def _bytes(self, start: int, stop: int) -> Tensor:
        size = self._row_bytes()
        data = torch.empty((stop - start) * size, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + start * size)
            if file.readinto(data.numpy().data) != len(data):
                raise OSError(f"{self.path} is cut short: it ends within {self.name}")
        return data

    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Shards:
    """A checkpoint's safetensors files. Only `tensors` downloads any."""

    def __init__(self, files: Files) -> None:
        self._files, self._places = files, _index(files)

    def exist(self) -> bool:
        return self._places is not None or self._files.has(SAFE_WEIGHTS_NAME)

    def are_on_disk(self, is_wanted: Callable[[str], bool]) -> bool:
        return all(map(self._files.on_disk, self._holding(is_wanted)))

    def listed(self, is_wanted: Callable[[str], bool]) -> list[str] | None:
        """The wanted names in the index, if there is one."""
        return None if self._places is None else list(filter(is_wanted, self._places))

    def embedding_dtype(self) -> torch.dtype | None:
        """The dtype in which the model was saved. Other tensors may be kept in fp32, or packed."""
        for shard in self._holding(_is_vocabulary)[:1]:
            if path := self._files.on_disk(shard):
                dtypes = [tensor.dtype for tensor in _header(path, _is_vocabulary).values()]
            elif self._files.hub and self._files.has(shard):
                header = self._files.hub.dtypes_in(shard)
                dtypes = [_dtype(name, header[name]) for name in filter(_is_vocabulary, header)]
            else:
                break
            return next((d for d in dtypes if d.is_floating_point and d.itemsize > 1), None)
        return None

    def tensors(self, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
        """The wanted tensors, by name. A shard that the index gives none of is never opened."""
        if not self.exist():
            raise FileNotFoundError(
                f"{self._files.name} has neither {SAFE_WEIGHTS_NAME} nor "
                f"{SAFE_WEIGHTS_INDEX_NAME}; only safetensors checkpoints are read"
            )
        shards = self._holding(is_wanted)
        tensors: dict[str, Stored] = {}
        for shard, path in zip(shards, self._files.require_all(shards), strict=True):
            for name, tensor in _header(path, is_wanted).items():
                if name not in tensors or (self._places or {}).get(name) == shard:
                    tensors[name] = tensor
        return tensors

    def _holding(self, is_wanted: Callable[[str], bool]) -> list[str]:
        if self._places is None:
            return [SAFE_WEIGHTS_NAME]
        return sorted({shard for name, shard in self._places.items() if is_wanted(name)})


def _is_vocabulary(name: str) -> bool:
    return _VOCABULARY.fullmatch(name) is not None


def _index(files: Files) -> dict[str, str] | None:
    """Each tensor's shard, or None if the checkpoint is one file."""
    if (path := files.find(SAFE_WEIGHTS_INDEX_NAME)) is None:
        return None
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(s, str) for s in places.values()):
        raise ValueError(f"{path} has no weight_map from tensors to files")
    # Saving one file over a sharded checkpoint leaves its index behind.
    is_stale = SAFE_WEIGHTS_NAME not in places.values() and files.has(SAFE_WEIGHTS_NAME)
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
        dtype, offset = _dtype(name, entry["dtype"]), entry["data_offsets"][0]
        shape = tuple(entry["shape"])
        tensors[name] = Stored(name, dtype, shape, path, _LENGTH_BYTES + length + offset)
    return tensors


def _dtype(name: str, code: str) -> torch.dtype:
    if code not in _DTYPES:
        raise ValueError(f"{name} is {code}, expected one of {', '.join(_DTYPES)}")
    return _DTYPES[code]
