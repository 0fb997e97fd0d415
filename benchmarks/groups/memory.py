"""Peaks of memory, saved activations and traffic. None depends on the machine's load."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

import prefillkit
import prefillkit.distributed.splitting.deepseek_v4
import prefillkit.distributed.splitting.loader  # So that no import counts as loading.
from prefillkit.bench.model.source import Source
from prefillkit.distributed import from_pretrained, init_mesh

from ..figures import CONFIGS, Figure, Row
from ..models import DEEPSEEK_WIDE, deepseek, forward, loss, prompt, qwen, with_lora
from ..packed_checkpoint import first_ranks_share, write_checkpoint
from ..processes import bytes_written, on_ranks, resident_rise
from .ranks import split_over_all

_LAYERS, _EXPERTS = 2, 32


def _qwen(is_patched: bool) -> Any:
    return prefillkit.patch(qwen()) if is_patched else qwen()


def _peak(is_patched: bool, tokens: int) -> int:
    """The most that torch's allocator holds for a prefill, beyond the weights and the cache."""
    model, ids = _qwen(is_patched), prompt(tokens)
    with torch.profiler.profile(profile_memory=True) as profile:
        cache = forward(model, ids)
    del cache
    assert profile.profiler and profile.profiler.kineto_results
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    return int(held.max() - held[-1])


def _saved(is_patched: bool, tokens: int) -> int:
    """What autograd saves in a LoRA step, less the weights. Each block counts once, and whole."""
    model, blocks = _qwen(is_patched), {}
    model = with_lora(split_over_all(model, train=True) if dist.get_world_size() > 1 else model)

    def note(tensor: Tensor) -> Tensor:
        blocks[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(model, prompt(tokens))
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(block.nbytes() for at, block in blocks.items() if at not in weights)


def _save_qwen(folder: str) -> int:
    Source(str(CONFIGS / "27B.json"), layers=2).load().save_pretrained(folder)
    return sum(file.stat().st_size for file in Path(folder).iterdir())


def _load_int8(folder: str) -> int:
    load, config = AutoModelForCausalLM.from_pretrained, prefillkit.Int8Config()
    return resident_rise(lambda: load(folder, quantization_config=config))


def _load_packed(folder: str) -> int:
    mesh = init_mesh(cp_size=dist.get_world_size())
    return resident_rise(lambda: from_pretrained(folder, mesh, expert_parallel=True))


def _sent(exchange: str, tokens: int) -> int:
    model, start = split_over_all(deepseek(DEEPSEEK_WIDE), exchange=exchange), bytes_written()
    forward(model, prompt(tokens))
    return bytes_written() - start


def _most(ranks: int, *call: Any) -> int:
    return int(max(on_ranks(ranks, *call)))


def _row(what: str, ours: int, baseline: str, theirs: int) -> Row:
    sizes = Figure(ours, "bytes"), Figure(theirs, "bytes")
    return {"What": what, "Size": sizes[0], "Beside": baseline, "Its size": sizes[1]}


def rows(rounds: int) -> Iterator[Row]:
    ours, stock = (_most(1, _peak, is_patched, 8192) for is_patched in (True, False))
    yield _row("Peak of prefilling 8,192 tokens", ours, "Stock", stock)
    ours, stock = (_most(1, _saved, is_patched, 2048) for is_patched in (True, False))
    yield _row("LoRA's saved activations, 2,048 tokens", ours, "Stock", stock)
    yield _row("The same, on two ranks", _most(2, _saved, True, 2048), "One rank", ours)
    with tempfile.TemporaryDirectory() as folder:
        size = _most(1, _save_qwen, folder)
        yield _row("Peak of loading as int8", _most(1, _load_int8, folder), "bf16 files", size)
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(1, write_checkpoint, Path(folder), _LAYERS, _EXPERTS)
        peak, share = _most(2, _load_packed, folder), first_ranks_share(_LAYERS, _EXPERTS, 2)
        yield _row("Peak of loading packed DeepSeek-V4", peak, "Its share", share)
    ours, hidden = (_most(2, _sent, exchange, 8192) for exchange in ("boundary", "hidden"))
    yield _row("DeepSeek-V4's traffic, 8,192 tokens", ours, '`exchange="hidden"`', hidden)
