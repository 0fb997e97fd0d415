"""Qwen3.5 over CP ranks, in bf16: four layers at the 0.8B's widths, or narrow ones for counting."""

import os
import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import peft
import torch
import torch.distributed as dist
from qwen_patch import VOCABULARY, build
from torch import Tensor
from training import RANK, lora_loss, saved_mib

import prefillkit
from prefillkit import ops
from prefillkit.distributed import init_mesh, parallelize
from prefillkit.distributed.splitting.qwen3_5 import FAMILY
from prefillkit.distributed.splitting.splits import choose_split
from prefillkit.models.patching.call import Call

from .ranks import bytes_written, on_ranks, seconds, verdict

_GIB, _BF16_BYTES, _FP32_BYTES = 2**30, 2, 4
_PERIODS_OF_THE_0_8B = 6


def _model(shape: str, *, is_split: bool, trains: bool = False) -> Any:
    model = prefillkit.patch(build(shape, torch.bfloat16))
    if is_split:
        parallelize(model, init_mesh(cp_size=dist.get_world_size()), train=trains)
    if not trains:
        return model.requires_grad_(False)
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def _prompt(tokens: int) -> Tensor:
    return torch.randint(VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0))


def _prefill(model: Any, ids: Tensor) -> None:
    model(ids, logits_to_keep=1)


def _step(model: Any, ids: Tensor) -> None:
    lora_loss(model, ids).backward()


def _speedups(trains: bool, threads: list[int], tokens: int, rounds: int) -> list[float]:
    """Of the split model, over one process on each number of threads while the other rank idles."""
    cores = sorted(os.sched_getaffinity(0))
    # Otherwise the scheduler tends to wake a rank on the core of the one that it has waited for.
    own_core = [cores[dist.get_rank() % len(cores)]]
    os.sched_setaffinity(0, own_core)
    alone, split = (_model("0.8B", is_split=each, trains=trains) for each in (False, True))
    work = _step if trains else _prefill

    def on_first_rank(count: int, ids: Tensor) -> None:
        if dist.get_rank() == 0:
            os.sched_setaffinity(0, cores)
            torch.set_num_threads(count)
            work(alone, ids)
            torch.set_num_threads(1)
            os.sched_setaffinity(0, own_core)

    runs: dict[str, Callable[[Tensor], None]] = {"cp2": partial(work, split)}
    runs |= {f"{count} threads": partial(on_first_rank, count) for count in threads}
    for run in runs.values():
        run(_prompt(min(tokens, 512)))
    ratios = []
    for _ in range(rounds):
        taken = {name: max(seconds(partial(run, _prompt(tokens)))) for name, run in runs.items()}
        if dist.get_rank() == 0:
            print(", ".join(f"{name}: {time:.2f} s" for name, time in taken.items()), flush=True)
        ratios.append([taken[f"{count} threads"] / taken["cp2"] for count in threads])
    return [statistics.median(column) for column in zip(*ratios, strict=True)]


def qwen_speed(tokens: int = 16384, rounds: int = 3) -> bool:
    """Qwen3.5's prefill at cp 2, beside one patched process on one thread and on two."""
    one, two = on_ranks(2, _speedups, False, [1, 2], tokens, rounds)[0]
    met = verdict(f"cp2 is {one:.2f}x one thread, target 1.8x", one >= 1.8)
    return verdict(f"cp2 is {two:.2f}x two threads, target 0.95x", two >= 0.95) and met


def qwen_training(tokens: int = 16384, rounds: int = 2) -> bool:
    """A LoRA step at cp 2, beside one patched thread."""
    [ratio] = on_ranks(2, _speedups, True, [1], tokens, rounds)[0]
    return verdict(f"cp2 is {ratio:.2f}x one thread, target 1.7x", ratio >= 1.7)


def _saved(tokens: int) -> float:
    model = _model("0.8B", is_split=dist.get_world_size() > 1, trains=True)
    return saved_mib(model, partial(lora_loss, model, _prompt(tokens)))


def qwen_activations(tokens: int = 16384) -> bool:
    """What a LoRA step saves for its backward pass on the worst rank, over one process's."""
    [whole], met = on_ranks(1, _saved, tokens), []
    for cp, target in ((2, 0.58), (4, 0.33)):
        share = max(on_ranks(cp, _saved, tokens)) / whole
        text = f"cp{cp} saves {share:.1%} of {whole:.0f} MiB, target {target:.0%}"
        met.append(verdict(text, share <= target))
    return all(met)


def _count(tokens: int) -> Counter[str]:
    """The work that this rank gives the operators in one prefill, and the bytes that it sends."""
    model, counts = _model("narrow", is_split=True), Counter[str]()
    attention, rule = ops.causal_attention, ops.chunk_gated_delta_rule

    def counting_attention(q: Tensor, k: Tensor, *others: Any, **options: Any) -> Any:
        rows, keys = q.shape[1], k.shape[1]
        counts.update(rows=rows, pairs=rows * keys - rows * (rows - 1) // 2)
        return attention(q, k, *others, **options)

    def counting_rule(q: Tensor, *others: Any, **options: Any) -> Any:
        counts.update(rule_rows=q.shape[1])
        return rule(q, *others, **options)

    _prefill(model, _prompt(64))
    with mock.patch.multiple(
        ops, causal_attention=counting_attention, chunk_gated_delta_rule=counting_rule
    ):
        start = bytes_written()
        _prefill(model, _prompt(tokens))
    counts["bytes"] = bytes_written() - start
    return counts


def _predict(model: Any, tokens: int, cp: int) -> dict[str, float]:
    """The same counts by formula, and how many summaries a rank folds."""
    config, mixer = model.config, model.model.layers[0].linear_attn
    size = FAMILY.chunk_size(Call(model.model, {"input_ids": _prompt(tokens)}), cp) or tokens
    own_pieces = 2 if choose_split([size], cp, "auto") == "zigzag" else 1
    has_summaries, linear = own_pieces * cp > 2, config.layer_types.count("linear_attention")
    pieces = linear * own_pieces * -(-tokens // size)
    state, history = mixer.value_dim * mixer.head_k_dim, mixer.conv_kernel_size * mixer.conv_dim
    if has_summaries:
        transition = mixer.num_v_heads * mixer.head_k_dim**2
        piece_bytes = (state + transition) * _FP32_BYTES + history * _BF16_BYTES
    else:
        piece_bytes = (state + history) * _FP32_BYTES
    token_bytes = 2 * config.num_key_value_heads * config.head_dim * _BF16_BYTES
    # In each contiguous chunk, the last rank's queries have this many more keys than the mean.
    more_keys = size * (cp - 1) / (2 * cp) if own_pieces == 1 else 0
    return {
        "rows": tokens / cp,
        "pairs": tokens / cp * ((tokens + 1) / 2 + more_keys),
        "rule_rows": linear * tokens / cp * (2 if has_summaries else 1),
        "bytes": (cp - 1) * (pieces * piece_bytes + tokens / cp * token_bytes),
        "folds": pieces * cp if has_summaries else 0,
    }


def _operations(model: Any, counts: dict[str, float]) -> float:
    """Twice the multiplications. For each token, the delta rule has three with its state."""
    config, mixer = model.config, model.model.layers[0].linear_attn
    weights = sum(weight.numel() for weight in model.model.layers.parameters() if weight.dim() == 2)
    state = mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
    attention = 2 * config.num_attention_heads * config.head_dim * counts["pairs"]
    rule = state * (3 * counts["rule_rows"] + mixer.head_k_dim * counts["folds"])
    return float(2 * (weights * counts["rows"] + attention + rule))


def qwen_scaling(tokens: int = 32768) -> bool:
    """The busiest rank's work and traffic up to cp 8, and a projection to a million tokens."""
    narrow, errors = build("narrow", torch.bfloat16), []
    print(f"COUNTED on a narrow model, {tokens} tokens: the most of any rank, and over the formula")
    for cp in (1, 2, 4, 8):
        by_rank, predicted = on_ranks(cp, _count, tokens), _predict(narrow, tokens, cp)
        most = {name: max(counts[name] for counts in by_rank) for name in by_rank[0]}
        ratios = {name: most[name] / predicted[name] for name in most if predicted[name]}
        errors += [abs(ratio - 1) for ratio in ratios.values()]
        print(f"cp{cp} " + ", ".join(f"{n} {most[n]:,} ({r:.3f})" for n, r in ratios.items()))

    print("PROJECTED, not measured: 1,048,576 tokens through the 24 layers of Qwen3.5-0.8B")
    model = build("0.8B", torch.bfloat16)
    whole = _operations(model, _predict(model, 2**20, 1))
    for cp in (8, 64):
        counts = _predict(model, 2**20, cp)
        work, sent = _operations(model, counts), _PERIODS_OF_THE_0_8B * counts["bytes"]
        print(
            f"cp{cp}: a rank does {_PERIODS_OF_THE_0_8B * work / 1e12:.0f} TFLOP, "
            f"1/{whole / work:.1f} of one process's, and sends {sent / _GIB:.1f} GiB"
        )
    return verdict(f"the formula is within {max(errors):.1%} of the counts", max(errors) <= 0.05)
