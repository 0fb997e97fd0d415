"""Stock transformers beside `prefillkit.patch`, on random weights at Qwen3.5's dimensions.

The model is one period of the architecture: three linear-attention layers and a full one. The heap
is left as a user's program has it, so page faults count.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import Tensor

import prefillkit
from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import time_in_turns

CPU = torch.device("cpu")
_SIZES = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)
#: The 27B's heads and MLP are one rank's share at TP 2. The narrow one is for very long prompts.
SHAPES = {
    "narrow": (256, 896, 1, 1, 4, 4),
    "0.8B": (1024, 3584, 8, 2, 16, 16),
    "9B": (4096, 12288, 16, 4, 16, 32),
    "27B-tp2": (5120, 8704, 12, 2, 8, 24),
    "35B-moe": (2048, 512, 16, 2, 16, 32),
}
#: Small, because the real output head is shared among all periods.
VOCABULARY = 4096
_STEPS = ("prefill", "decode", "padded", "train")


def build(shape: str, dtype: torch.dtype) -> Any:
    sizes: dict[str, Any] = dict(zip(_SIZES, SHAPES[shape], strict=True))
    cls: Any = transformers.Qwen3_5ForCausalLM
    if shape.endswith("moe"):
        cls, width = transformers.Qwen3_5MoeForCausalLM, sizes.pop("intermediate_size")
        sizes |= {"num_experts": 256, "num_experts_per_tok": 8}
        sizes |= {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    config = cls.config_class(vocab_size=VOCABULARY, num_hidden_layers=4, head_dim=256, **sizes)
    with torch.device("meta"):
        model = cls._from_config(config, dtype=dtype)
    torch.manual_seed(0)
    # Drawing every weight would take longer than the benchmark.
    block = (torch.randn(1_000_003) * config.initializer_range).to(dtype)
    for weight in model.to_empty(device=CPU).parameters():
        for part in weight.data.view(-1).split(len(block)):
            part.copy_(block[: len(part)])
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


def share_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def peak_mib(call: Callable[[], object], *, without_result: bool = False) -> float:
    """The most memory that torch's allocator holds for a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = call()
    del result
    assert profile.profiler and profile.profiler.kineto_results
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0)
    return float(held.max() - held[-1] * without_result) / 2**20


@torch.no_grad()
def prefill(model: Any, prompt: Tensor, **options: Any) -> Any:
    return model(prompt, logits_to_keep=1, **options).cache


def train(model: Any, prompt: Tensor) -> None:
    model.zero_grad()
    model(prompt, labels=prompt, use_cache=False).loss.backward()


def steps(name: str, models: dict[str, Any], prompt: Tensor) -> dict[str, Callable[[], object]]:
    """For each model. A padded batch has four rows, whose lengths fall from the prompt's."""
    options: dict[str, Any] = {}
    for model in models.values():
        model.train(name == "train")
    if name == "padded":
        paddings = torch.arange(4)[:, None] * (prompt.shape[1] // 5)
        options["attention_mask"] = torch.arange(prompt.shape[1]) >= paddings
        prompt = prompt.repeat(4, 1)
    if name == "decode":
        cache, token = prefill(models["patched"], prompt), prompt[:, :1]
        caches = {each: copy.deepcopy(cache) for each in models}
        return {each: partial(prefill, models[each], token, cache=caches[each]) for each in models}
    step: Any = train if name == "train" else prefill
    return {each: partial(step, model, prompt, **options) for each, model in models.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="0.8B")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048])
    parser.add_argument("--steps", choices=_STEPS, nargs="*", default=_STEPS[:2])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", nargs="*", choices=("stock", "patched"), default=())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    stock = build(options.shape, getattr(torch, options.dtype))
    models = {"stock": stock, "patched": prefillkit.patch(share_weights(stock))}
    title = f"{options.shape}, {options.dtype}, {cpu_model()}, {options.threads} threads"
    table = Table("", "tokens", *models, "gain", title=title)
    for tokens in options.tokens:
        prompt = torch.randint(VOCABULARY, (1, tokens))
        for step in options.steps:
            rounds = options.rounds * (10 if step == "decode" else 1)
            timings = time_in_turns(steps(step, models, prompt), rounds, CPU)
            times = (f"{timings.median(name) * 1e3:.1f}" for name in models)
            table.add_row(f"{step} (ms)", str(tokens), *times, f"{timings.ratio(*models):.2f}x")
        if options.memory:
            calls = steps("prefill", models, prompt)
            peaks = {n: f"{peak_mib(calls[n], without_result=True):.1f}" for n in options.memory}
            table.add_row("peak beyond the cache (MiB)", str(tokens), *map(peaks.get, models))
    Console().print(table)


if __name__ == "__main__":
    main()
