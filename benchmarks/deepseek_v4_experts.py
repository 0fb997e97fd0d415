"""One layer's routed experts at V4-Flash's widths: packed, beside the same weights in bf16.

Each call routes its tokens anew, so the weights come from memory, as in a whole model.
"""

import argparse
from functools import partial
from typing import Any

import torch
from large_weights import DISTINCT_EXPERTS, expert_stack
from rich.console import Console
from rich.table import Table
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import time_in_turns, warm_heap
from prefillkit.models.deepseek_v4.experts import LoopedExperts
from prefillkit.models.linear.experts import WholeExperts
from prefillkit.models.linear.packed import BLOCKS, FP4, Format
from prefillkit.ops.linear.reference import unpack

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def build(config: Any) -> tuple[Any, Any]:
    """The stock experts, and the same in FP4."""
    with torch.device("meta"):
        stock = DeepseekV4Experts(config)
    for name, stack in list(stock.named_parameters()):
        setattr(stock, name, torch.nn.Parameter(expert_stack(stack.shape, BF16), False))
    format, numbers = Format(FP4, torch.uint8, BLOCKS[FP4]), range(stock.num_experts)
    packed: Any = WholeExperts(stock, numbers[:DISTINCT_EXPERTS], lambda _: format)
    packed.to_empty(device=CPU)
    distinct = [packed.get_submodule(str(number)) for number in numbers[:DISTINCT_EXPERTS]]
    for number, expert in enumerate(distinct):
        places = *stock.gate_up_proj[number].chunk(2), stock.down_proj[number]
        for linear, place in zip(expert.values(), places, strict=True):
            place.copy_(unpack(linear.codes.random_(256), linear.scales.random_(118, 122), BF16))
    for number in numbers:
        packed.add_module(str(number), distinct[number % DISTINCT_EXPERTS])
    return stock, packed


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warm_heap()
    config = DeepseekV4Config(n_routed_experts=options.experts)
    config._experts_implementation = "auto"
    stock, packed = build(config)
    layers = {"stock bf16": stock, "patched bf16": LoopedExperts(stock, None), "FP4": packed}

    def inputs(tokens: int) -> tuple[torch.Tensor, ...]:
        weights, choices = torch.rand(tokens, options.experts).topk(config.num_experts_per_tok)
        return torch.randn(tokens, config.hidden_size, dtype=BF16), choices, weights.to(BF16)

    def step(name: str, tokens: int) -> object:
        return layers[name](*inputs(tokens))

    sample = inputs(2)
    expected, actual = stock(*sample).float(), packed(*sample).float()
    if not (actual - expected).norm() < 0.02 * expected.norm():
        raise SystemExit("the packed experts compute something else")
    title = f"ms a step; {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("tokens", *layers, "over stock", "over patched", title=title)
    for tokens in options.tokens:
        timings = time_in_turns({n: partial(step, n, tokens) for n in layers}, options.rounds, CPU)
        times = (f"{timings.median(name) * 1e3:.1f}" for name in layers)
        ratios = (f"{timings.ratio(name, to='FP4'):.2f}x" for name in layers if name != "FP4")
        table.add_row(str(tokens), *times, *ratios)
    Console().print(table)


if __name__ == "__main__":
    main()
