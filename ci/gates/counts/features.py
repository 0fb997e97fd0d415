"""The documented features, each as a user runs it with prefillkit and without.

A feature prepares, and returns the call that is counted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import prefillkit
from prefillkit.models.caches import CACHE_KEYWORD

from .devices import Device, backward
from .models import model_of

TOKENS = 8192

Counted = Callable[[], object]


@dataclass(frozen=True)
class Run:
    """One side of a comparison."""

    family: str
    device: Device
    is_patched: bool

    @property
    def model(self) -> Any:
        return model_of(self.family, self.is_patched)

    @property
    def can_pack(self) -> bool:
        """Stock takes packed sequences only in Qwen's layers, and only with the libraries."""
        return self.is_patched or (self.device.has_libraries and self.family.startswith("qwen"))

    def tensor(self, values: Tensor) -> Tensor:
        return values.to(torch.device(self.device.type, 0))

    def ids(self, *shape: int) -> Tensor:
        return self.tensor(torch.ones(shape, dtype=torch.long))


def _infer(run: Run, *calls: dict[str, Any]) -> Counted:
    decoder = run.model.eval().model
    return torch.no_grad()(lambda: [decoder(**each) for each in calls])


def _train(run: Run, *calls: dict[str, Any], is_checkpointed: bool = False) -> Counted:
    model = run.model.train()
    if is_checkpointed:
        # Its check of the saved tensors' devices sees through the disguise half of the time.
        options = {"preserve_rng_state": False, "determinism_check": "none"}
        model.activation_checkpointing_enable({"use_reentrant": False, **options})

    def step() -> None:
        try:
            for each in calls:
                backward(model.model(**each).last_hidden_state.sum())
        finally:
            model.zero_grad()
            model.activation_checkpointing_disable()

    return step


def _whole(run: Run, tokens: int = TOKENS) -> dict[str, Any]:
    return {"input_ids": run.ids(1, tokens)}


def _prompt(run: Run) -> dict[str, Any]:
    """With the arguments that `generate` gives."""
    positions = run.tensor(torch.arange(TOKENS)[None])
    return _whole(run) | {"attention_mask": run.ids(1, TOKENS), "position_ids": positions}


def _padded(run: Run, tokens: int, on_left: bool) -> dict[str, Any]:
    """Four rows, of which the shortest is a quarter full."""
    mask = torch.arange(tokens) < torch.tensor([[4], [3], [2], [1]]) * tokens // 4
    mask = (mask.flip(1) if on_left else mask).long()
    return {"input_ids": run.ids(4, tokens), "attention_mask": run.tensor(mask)}


def _packed(run: Run, tokens: int, shares: tuple[int, ...] = (4, 2, 1, 1)) -> list[dict[str, Any]]:
    """As a flattening collator gives them, or one at a time where stock cannot take that."""
    lengths = torch.tensor(shares) * tokens // sum(shares)
    if not run.can_pack:
        return [_whole(run, int(length)) | {"use_cache": False} for length in lengths]
    bounds = run.tensor(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int())
    positions = torch.cat([torch.arange(int(length)) for length in lengths])
    call = {
        "position_ids": run.tensor(positions[None]),
        "seq_idx": run.tensor(torch.repeat_interleave(lengths).int()[None]),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max())),
    }
    return [_whole(run, tokens) | call | {"use_cache": False}]


def _decode(run: Run, is_padded: bool) -> Counted:
    """The first step after a prefill, with the arguments that `generate` gives."""
    cache = {CACHE_KEYWORD: transformers.DynamicCache(config=run.model.config)}
    prompt = _padded(run, TOKENS // 4, on_left=True) if is_padded else _prompt(run)
    mask = prompt["attention_mask"]
    _infer(run, prompt | cache)()
    step = {"input_ids": run.ids(len(mask), 1), "position_ids": mask.sum(1, keepdim=True)}
    return _infer(run, step | cache | {"attention_mask": torch.cat([mask, mask[:, -1:]], 1)})


def _branches(run: Run) -> Counted:
    """Stock runs the text once for each branch."""
    model, text, branches = run.model.eval(), run.ids(2048), list(run.ids(4, 256))
    if run.is_patched:
        return torch.no_grad()(partial(prefillkit.forward_branches, model, text, branches))
    rows = run.ids(4, 2048 + 256)
    return torch.no_grad()(partial(model, rows, logits_to_keep=256, use_cache=False))


def _stored_prefix(run: Run) -> Counted:
    """A prompt of which all but the last eighth has been seen. Stock runs all of it."""
    prompt = run.ids(1, TOKENS // 2)
    if not run.is_patched:
        return _infer(run, {"input_ids": prompt})
    store = prefillkit.PrefixCache(run.model.eval(), max_bytes=1 << 34)
    store.prefill(prompt[:, : -TOKENS // 16])
    return partial(store.prefill, prompt)


_TRAINED = TOKENS // 2
FEATURES: dict[str, Callable[[Run], Counted]] = {
    "prefill": lambda run: _infer(run, _prompt(run)),
    "padded prefill": lambda run: _infer(run, _padded(run, TOKENS // 4, on_left=True)),
    "long padded prefill": lambda run: _infer(run, _padded(run, TOKENS, on_left=True)),
    "packed prefill": lambda run: _infer(run, *_packed(run, TOKENS)),
    "decode": partial(_decode, is_padded=False),
    "padded decode": partial(_decode, is_padded=True),
    "training": lambda run: _train(run, _whole(run, _TRAINED)),
    "checkpointed training": lambda run: _train(run, _whole(run, _TRAINED), is_checkpointed=True),
    "padded training": lambda run: _train(run, _padded(run, _TRAINED // 4, on_left=False)),
    "packed training": lambda run: _train(run, *_packed(run, _TRAINED)),
    "long padded training": lambda run: _train(run, _padded(run, TOKENS, on_left=False)),
    "packed training, 64": lambda run: _train(run, *_packed(run, TOKENS, (1,) * 64)),
    "forward_branches": _branches,
    "PrefixCache": _stored_prefix,
}
