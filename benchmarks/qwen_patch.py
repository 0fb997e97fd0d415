"""Stock transformers beside `prefillkit.patch`, on random weights at Qwen3.5's dimensions.

The model is one period of the architecture: three linear-attention layers and a full one.
"Linear only" is the stock model with just the patch's Linear layers, so that the gain over it is
the fused operators' own. Where torch picks a fast matmul, it runs the same code as stock.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

import prefillkit
from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import time_in_turns, warm_heap
from prefillkit.models.linear.dense import reroute_linears

CPU = torch.device("cpu")
#: The 27B's heads and MLP are one rank's share at TP 2.
SHAPES: dict[str, dict[str, Any]] = {
    "0.8B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "27B-tp2": {
        "hidden_size": 5120,
        "intermediate_size": 8704,
        "num_attention_heads": 12,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 24,
    },
}
#: Small, because the real output head is shared among all periods.
VOCABULARY = 4096


def build(shape: str, dtype: torch.dtype) -> Any:
    config = Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=4,
        num_key_value_heads=2,
        head_dim=256,
        **SHAPES[shape],
    )
    torch.manual_seed(0)
    return Qwen3_5ForCausalLM._from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]


def share_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def peak_mib(call: Callable[[], object]) -> float:
    """The most memory that torch's allocator holds for a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.profiler and profile.profiler.kineto_results
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return float(changes.cumsum(0).max()) / 2**20


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="0.8B")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warm_heap()
    model = build(options.shape, getattr(torch, options.dtype))
    prompt = torch.randint(VOCABULARY, (1, options.tokens))
    models = {name: share_weights(model) for name in ("stock", "Linear only", "patched")}
    reroute_linears(models["Linear only"])
    prefillkit.patch(models["patched"])
    caches = {}

    def prefill(name: str) -> None:
        caches[name] = models[name](prompt, logits_to_keep=1).cache

    def decode(name: str) -> None:
        models[name](prompt[:, :1], cache=caches[name])

    title = f"{options.shape}, {options.dtype}, {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("", *models, "over stock", "over Linear only", title=title)
    for label, step, rounds in (
        (f"first token of {options.tokens} (ms)", prefill, options.rounds),
        ("decode step (ms)", decode, 20 * options.rounds),
    ):
        timings = time_in_turns({name: partial(step, name) for name in models}, rounds, CPU)
        times = (f"{timings.median(name) * 1e3:.1f}" for name in models)
        ratios = (f"{timings.ratio(name, to='patched'):.2f}x" for name in ("stock", "Linear only"))
        table.add_row(label, *times, *ratios)
    peaks = (f"{peak_mib(partial(prefill, name)):.0f}" for name in models)
    table.add_row("prefill's peak memory (MiB)", *peaks)
    Console().print(table)


if __name__ == "__main__":
    main()
