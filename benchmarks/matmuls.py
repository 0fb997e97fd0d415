"""The Linear layers and the experts at Qwen3.5's widths, in GFLOP/s, beside torch's."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from large_weights import fill
from rich.console import Console
from rich.table import Table
from torch.nn.functional import linear
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeExperts

from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import time_in_turns, warm_heap
from prefillkit.models.linear.dense import fastest_linear
from prefillkit.models.linear.stacked import FusedExperts
from prefillkit.ops import linear as kernels
from prefillkit.ops.runtime.gating.workload import matmul_limit

CPU = torch.device("cpu")
#: Inputs and outputs of the MLPs' layers.
LAYERS = {
    "0.8B up": (1024, 3584),
    "0.8B down": (3584, 1024),
    "9B up": (4096, 12288),
    "27B down": (17408, 5120),
}
#: Each call takes the next of several copies, so that weights come from memory as in a model.
_COLD_BYTES = 128 << 20

#: For a number of tokens: the products, and the calls of torch, `patch` and `quantize`.
Work = Callable[[int], tuple[int, list[Callable[[], object]]]]


def layer(inputs: int, outputs: int, dtype: torch.dtype) -> Work:
    weight = fill(torch.empty(outputs, inputs, dtype=dtype))
    codes, scales = kernels.round_rows(weight)
    floats, bytes_ = (
        cycle([t.clone() for _ in range(1 + _COLD_BYTES // t.nbytes)]) for t in (weight, codes)
    )

    def work(tokens: int) -> Any:
        x = fill(torch.empty(tokens, inputs, dtype=dtype), 1)
        return x.numel() * outputs, [
            lambda: linear(x, next(floats)),
            lambda: fastest_linear(x, next(floats)),
            lambda: kernels.linear(x, next(bytes_), scales),
        ]

    return work


def experts(dtype: torch.dtype) -> Work:
    config: Any = Qwen3_5MoeTextConfig(
        hidden_size=2048, moe_intermediate_size=512, num_experts=256, num_experts_per_tok=8
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        stock = Qwen3_5MoeExperts(config).to(dtype)  # type: ignore[no-untyped-call]
    first, down = (kernels.round_rows(fill(p)) for p in stock.to_empty(device=CPU).parameters())
    rounded = *first[0].chunk(2, 1), down[0], *first[1].chunk(2, 1), down[1]

    def in_int8(*routes: Any) -> object:
        return kernels.routed_experts(*routes, *rounded).to(dtype)

    def work(tokens: int) -> Any:
        x = fill(torch.empty(tokens, config.hidden_size, dtype=dtype), 1)
        draws = (torch.rand(tokens, config.num_experts).topk(8) for _ in range(15))
        routes = cycle([(x, choices, shares.to(dtype)) for shares, choices in draws])
        blocks = stock, FusedExperts(stock, None), in_int8
        calls = [partial(lambda block: block(*next(routes)), block) for block in blocks]
        return 3 * 8 * x.numel() * config.moe_intermediate_size, calls

    return work


@torch.no_grad()
def main() -> None:
    builders = {name: partial(layer, *sizes) for name, sizes in LAYERS.items()}
    builders["35B experts"] = partial(experts)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=builders, default=list(builders))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 2048])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warm_heap()
    dtype, names = getattr(torch, options.dtype), ("torch", "patch", "int8")
    limit = matmul_limit(1, CPU, bf16_dots=dtype == torch.bfloat16)
    title = f"GFLOP/s in {options.dtype}; {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("layer", "tokens", *names, "patch / torch", f"of the {limit.name}", title=title)
    for name in options.layers:
        work = builders[name](dtype)
        for tokens in options.tokens:
            products, calls = work(tokens)
            turns = dict(zip(names, calls, strict=True), limit=limit.call)
            timings = time_in_turns(turns, options.rounds, CPU)
            rates = (f"{2 * products / timings.median(each) / 1e9:.0f}" for each in names)
            share = timings.ratio("limit", to="patch") * limit.factor * products
            gain = timings.ratio("torch", to="patch")
            table.add_row(name, str(tokens), *rates, f"{gain:.2f}x", f"{share:.0%}")
    Console().print(table)


if __name__ == "__main__":
    main()
