"""Whole requests to vLLM with the plugin on and off, on random weights at Qwen3.5-0.8B's widths.

Each engine has its own process, and they take turns. With fewer than the model's 24 layers, the
vocabulary shrinks too, so that the output head keeps its share of a step.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import Qwen3_5TextConfig

from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import Timings, warm_heap

LAYERS, VOCABULARY = 24, 248320
ENGINES = {"off": "", "on": "prefillkit"}
#: The prompt's length and the tokens that follow it, when decode is timed.
SHORT_PROMPT, DECODE_STEPS = 8, 12
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # A worker in a further process would spin while the other engine has its turn.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # This is how a chip earns its place among those where the plugin is on by default.
    "PREFILLKIT_VLLM": "1",
}
_engine: Any = None


def write_config(folder: Path, layers: int) -> None:
    Qwen3_5TextConfig(
        architectures=["Qwen3_5ForCausalLM"],
        vocab_size=VOCABULARY * layers // LAYERS,
        num_hidden_layers=layers,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ).save_pretrained(folder)


def start(plugins: str, folder: Path, options: argparse.Namespace) -> None:
    global _engine
    os.environ.update(ENVIRONMENT, VLLM_PLUGINS=plugins)
    from vllm import LLM

    warm_heap()
    _engine = LLM(
        str(folder),
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=options.eager,
        enable_prefix_caching=False,
        max_model_len=options.tokens + 64,
        max_num_batched_tokens=options.tokens + 64,
        kv_cache_memory_bytes=options.layers << 25,
    ).llm_engine
    if ("prefillkit" in _engine.vllm_config.additional_config) != bool(plugins):
        raise RuntimeError("the plugin changed nothing; vLLM's log says why")


def serve(batch: int, prompt: int, steps: int) -> float:
    """The seconds to the first token, or with `steps`, those between later ones."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1 + steps, temperature=0, ignore_eos=True)
    begun = time.perf_counter()
    for number in range(batch):
        tokens = random.choices(range(1000), k=prompt)
        _engine.add_request(str(number), {"prompt_token_ids": tokens}, sampling)
    ends = []
    while _engine.has_unfinished_requests():
        if _engine.step():
            ends.append(time.perf_counter())
    assert len(ends) == 1 + steps
    return (ends[-1] - ends[0]) / steps if steps else ends[0] - begun


def measure(options: argparse.Namespace, folder: Path) -> dict[str, Timings]:
    works = {
        f"first token of {options.tokens:,}": (1, options.tokens, 0),
        "decode at batch 8": (8, SHORT_PROMPT, DECODE_STEPS),
        "decode at batch 1": (1, SHORT_PROMPT, DECODE_STEPS),
    }
    results = {work: Timings({name: [] for name in ENGINES}) for work in works}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as off, ProcessPoolExecutor(1, spawn) as on:
        engines = dict(zip(ENGINES, (off, on), strict=True))
        for started in [engines[n].submit(start, ENGINES[n], folder, options) for n in ENGINES]:
            started.result()
        for work, sizes in works.items():
            # The first round warms up. Short requests vary more, and get more rounds.
            for number in range(1 + options.rounds * (2 if sizes[2] else 1)):
                for name in sorted(engines, reverse=bool(number % 2)):
                    seconds = engines[name].submit(serve, *sizes).result()
                    results[work].samples[name] += [seconds] if number else []
                    print(f"{work}, round {number}, {name}: {seconds * 1e3:.1f} ms", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, choices=range(4, LAYERS + 1, 4))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="do not compile the model")
    parser.add_argument("--plot", type=Path, help="save a bar chart")
    options = parser.parse_args()
    # vLLM finds its compiled graphs by the model's path, so it is the same on every run.
    folder = Path(__file__).parent.parent / "build" / f"vllm-{options.layers}-layers"
    write_config(folder, options.layers)
    results = measure(options, folder)

    mode = "eager" if options.eager else "compiled"
    title = f"{options.layers} layers of the 0.8B in vLLM, bf16, {mode}\n"
    title += f"{cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("", "off (ms)", "on (ms)", "speed-up", "its range", title=title)
    for work, timings in results.items():
        ratios = [off / on for off, on in zip(*timings.samples.values(), strict=True)]
        times = (f"{timings.median(name) * 1e3:.1f}" for name in ENGINES)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        table.add_row(work, *times, f"{statistics.median(ratios):.2f}x", spread)
    Console().print(table)
    if options.plot:
        from prefillkit.bench.plot import plot_bars

        gains = [timings.ratio("off", to="on") for timings in results.values()]
        plot_bars(options.plot, title, [*results], {"speed-up with the plugin": (gains, "%.2fx")})


if __name__ == "__main__":
    main()
