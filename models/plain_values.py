"""Checks of plain arguments."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor


def check_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {type(value).__name__}, expected an int")
    if value < minimum:
        raise ValueError(f"{name} is {value}, expected at least {minimum}")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} is {value}, expected at most {maximum}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, expected {' or '.join(map(repr, choices))}")


def check_token_ids(ids: object, model: Any, name: str = "input_ids") -> None:
    """On a GPU, the embedding would end the process over an id that it lacks."""
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is not a [batch, tokens] tensor of integers")
    if ids.numel() == 0:
        raise ValueError(f"{name} has no tokens, expected at least one")
    embedding = model.get_input_embeddings()
    size = getattr(embedding, "num_embeddings", None) or model.config.get_text_config().vocab_size
    for token in map(int, ids.aminmax()):
        if not 0 <= token < size:
            raise IndexError(f"{name} holds {token}, outside the vocabulary of {size} tokens")


def plain(value: Any) -> Any:
    """A tensor, an array or a NumPy number as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    count: int = plain(value)
    check_count(name, count, minimum, maximum)
    return count


def as_flag(name: str, value: object) -> bool:
    """None counts as False, as it does in transformers."""
    if (flag := plain(value)) not in (True, False, None):
        raise TypeError(f"{name} is {value!r}, expected True or False")
    return bool(flag)


def as_number(name: str, value: object, minimum: float, maximum: float) -> float:
    if isinstance(number := plain(value), bool) or not isinstance(number, int | float):
        raise TypeError(f"{name} is {type(value).__name__}, expected a number")
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} is {number}, expected from {minimum} to {maximum}")
    return float(number)
