"""Measure context parallelism on CPU ranks with one thread each.

Exits with status 1 if a target is missed. Needs Linux, glibc and two idle cores.
"""

import argparse
import inspect
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from parallel import models
from parallel.qwen import qwen_activations, qwen_scaling, qwen_speed, qwen_training
from parallel.ranks import bytes_written, on_ranks, peak_memory, seconds, verdict
from torch import Tensor
from transformers import DynamicCache

import prefillkit
from prefillkit.distributed import init_mesh, parallelize, plan_prefill

SPEEDUP_TARGETS = {"stock": 1.6, "patched": 1.7}
TRAFFIC_TARGET = 10
PLAN_TARGET_MS = 20
MIB = 2**20

Timings = dict[str, float]


def prompt(tokens: int) -> Tensor:
    return torch.randint(models.VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0))


def prefill(model: Any, ids: Tensor, chunk: int) -> Tensor:
    cache = DynamicCache(config=model.config)
    for part in torch.split(ids, chunk, dim=1):
        logits: Tensor = model(part, cache=cache, logits_to_keep=1).logits
    return logits


def split_over_all(model: Any, **options: Any) -> Any:
    return parallelize(model, init_mesh(cp_size=dist.get_world_size()), **options)


def time_in_turns(runs: dict[str, tuple[Any, list[int]]], tokens: int, rounds: int) -> Timings:
    """Each model's median time at its best chunk size. Every rank runs everything."""
    ids = prompt(tokens)
    outputs = [prefill(model, ids[:, :300], 300) for model, _ in runs.values()]
    torch.testing.assert_close(outputs, outputs[:1] * len(outputs), rtol=0, atol=1e-3)

    def timed(name: str, chunk: int) -> float:
        by_rank = seconds(partial(prefill, runs[name][0], ids, chunk))
        # A split prefill ends with its slower rank. A baseline is credited with its faster one.
        taken = max(by_rank) if name.startswith("cp2") else min(by_rank)
        if dist.get_rank() == 0:
            print(f"{name:16} chunks of {chunk:5}: {taken:6.2f} s", flush=True)
        return taken

    best = {
        name: min(chunks, key=partial(timed, name)) if len(chunks) > 1 else chunks[0]
        for name, (_, chunks) in runs.items()
    }
    turns = [{name: timed(name, chunk) for name, chunk in best.items()} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in runs}
    if dist.get_rank() == 0:
        print("medians: " + ", ".join(f"{name} {taken:.2f} s" for name, taken in medians.items()))
    return medians


def time_deepseek(tokens: int, rounds: int) -> Timings:
    runs = {
        "stock": (models.deepseek_small(), [128, 256, 512]),
        "patched": (prefillkit.patch(models.deepseek_small()), [1024, 2048]),
        "cp2": (split_over_all(models.deepseek_small(), split="zigzag"), [2048, 4096]),
    }
    return time_in_turns(runs, tokens, rounds)


def speed(tokens: int = 4096, rounds: int = 3) -> bool:
    """DeepSeek-V4's prefill at cp 2, against stock and patched models on both cores at once."""
    best = on_ranks(2, time_deepseek, tokens, rounds)[0]
    met = [
        verdict(f"cp2 is {ratio:.2f}x {name}, target {target}x", ratio >= target)
        for name, target in SPEEDUP_TARGETS.items()
        for ratio in [best[name] / best["cp2"]]
    ]
    return all(met)


def count_traffic(build: Callable[[], Any], exchange: str, tokens: int) -> list[int]:
    """The bytes that this rank writes in each layer, and then in the whole forward."""
    model = split_over_all(build(), exchange=exchange)
    layers, marks = model.model.layers, []
    layers[0].register_forward_pre_hook(lambda *_: marks.append(bytes_written()))
    for layer in layers:
        layer.register_forward_hook(lambda *_: marks.append(bytes_written()))
    start = bytes_written()
    prefill(model, prompt(tokens), tokens)
    return [*torch.tensor(marks).diff().tolist(), bytes_written() - start]


def mean_traffic(cp: int, build: Callable[[], Any], exchange: str, tokens: int) -> Tensor:
    by_rank = on_ranks(cp, count_traffic, build, exchange, tokens)
    sent = torch.tensor(by_rank, dtype=torch.float64).mean(0)
    layers = " ".join(f"{size / MIB:7.2f}" for size in sent[:-1])
    print(f"cp{cp} {exchange:8} {tokens:5} tokens: {layers}, in all {sent[-1] / MIB:7.2f}")
    return sent


def traffic(tokens: int = 8192) -> bool:
    """The bytes that DeepSeek-V4's two exchanges send, and a projection to more ranks."""
    print("Counted MiB sent by a rank, fp32: sliding, compressed-sparse, heavily compressed layer")
    hidden = mean_traffic(2, models.deepseek_wide, "hidden", tokens)
    two, four = (mean_traffic(cp, models.deepseek_wide, "boundary", tokens) for cp in (2, 4))

    # In an all-gather a rank sends cp - 1 shares. A share is a fixed halo, plus 1 / cp of what
    # grows with the prompt; the counts at two sizes tell these apart.
    def for_flash_in_bf16(sent: Tensor) -> float:
        return float(sent[:-1] @ sent.new_tensor(models.FLASH_LAYERS)) / 2 / MIB

    growing = 4 * (for_flash_in_bf16(two) - for_flash_in_bf16(four) / 3)
    halo = for_flash_in_bf16(two) - growing / 2
    print("PROJECTED, not measured: MiB sent by a rank for V4-Flash's 43 layers in bf16")
    for cp in (8, 16, 32, 64):
        gathered = (cp - 1) * 2 * for_flash_in_bf16(hidden) / cp
        print(f"cp{cp:<2} hidden {gathered:5.0f}, boundary {(cp - 1) * (halo + growing / cp):4.0f}")

    ratio = float(hidden[-1] / two[-1])
    text = f"boundary sends {ratio:.1f}x fewer bytes at cp2, target {TRAFFIC_TARGET}x"
    return verdict(text, ratio >= TRAFFIC_TARGET)


def measure_memory(tokens: int) -> int:
    model = split_over_all(models.deepseek_small())
    prefill(model, prompt(64), 64)
    return peak_memory(partial(prefill, model, prompt(tokens), tokens))


def memory(tokens: int = 4096) -> bool:
    """The peak memory of a one-shot DeepSeek-V4 prefill, above the weights, on the worst rank."""
    peaks = []
    for cp in (1, 2, 4):
        peaks.append(max(on_ranks(cp, measure_memory, tokens)))
        print(f"cp{cp:<3} {peaks[-1] / MIB:6.0f} MiB")
    return verdict("memory falls with cp", peaks == sorted(peaks, reverse=True))


def plan(tokens: int = 2**20) -> bool:
    """Planning 256 ragged sequences for 8 ranks."""
    cuts = torch.randint(tokens, (255,), generator=torch.Generator().manual_seed(0)).tolist()
    q_lens = torch.tensor([0, *sorted(cuts), tokens]).diff().tolist()
    slowest = 0.0
    for split in ("contiguous", "zigzag"):
        call = partial(plan_prefill, q_lens, [100] * 256, 8, 3, split)
        milliseconds = 1000 * statistics.median(timeit.repeat(call, number=1, repeat=21))
        print(f"{split:10} {milliseconds:.1f} ms")
        slowest = max(slowest, milliseconds)
    return verdict(f"target {PLAN_TARGET_MS} ms", slowest <= PLAN_TARGET_MS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    of_qwen = qwen_speed, qwen_training, qwen_activations, qwen_scaling
    measures: list[Callable[..., bool]] = [speed, traffic, memory, plan, *of_qwen]
    for measure in measures:
        command = commands.add_parser(measure.__name__.replace("_", "-"), help=measure.__doc__)
        command.set_defaults(measure=measure)
        for name, parameter in inspect.signature(measure).parameters.items():
            command.add_argument(f"--{name}", type=int, default=parameter.default)
    options = vars(parser.parse_args())
    torch.set_num_threads(1)
    return 0 if options.pop("measure")(**options) else 1


if __name__ == "__main__":
    sys.exit(main())
