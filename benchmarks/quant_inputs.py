"""Quantising a router's own counts, or FP8 input, over the plain path's time for the same result.

The plain path gets its input already padded, or already dequantised, at no charge. It exits with 1
if a ratio is over the target.
"""

from collections.abc import Callable
from functools import partial

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.functional import pad

from prefillkit.bench.command import cpu_model
from prefillkit.bench.flags import Parser, count_up_to
from prefillkit.bench.timing import set_up_gate, time_in_turns
from prefillkit.ops import fused_transpose_split_quant as quantise
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

TARGET = 1.15
BLOCK = 128
#: Tokens, columns and experts. The first two have Qwen3.5-0.8B's widths.
SHAPES = ((2048, 1024, 8), (2048, 3584, 8), (8192, 2048, 64), (4096, 4096, 2), (4096, 7168, 5))
INPUTS = ("pad=True", "FP8, float32", "FP8, e8m0")

Call = Callable[[], tuple[list[Tensor], list[Tensor]]]


def routed(items: int, experts: int) -> list[int]:
    return torch.randint(experts, (items,)).bincount(minlength=experts).tolist()


def unpadded_and_plain(x: Tensor, experts: int) -> tuple[Call, Call]:
    counts = routed(len(x), experts)
    parts = [pad(part, (0, 0, 0, -len(part) % BLOCK)) for part in x.split_with_sizes(counts)]
    plain = partial(quantise, torch.cat(parts), [len(part) for part in parts])
    return partial(quantise, x, counts, pad=True), plain


def fp8_and_plain(x: Tensor, experts: int, scale_dtype: torch.dtype) -> tuple[Call, Call]:
    counts = [BLOCK * blocks for blocks in routed(len(x) // BLOCK, experts)]
    groups = torch.unflatten(x, 1, (-1, BLOCK))
    # Half of e4m3's range, because e8m0 may round a scale down.
    scales = (groups.abs().amax(2).float() / 224).to(scale_dtype)
    factors = scales.float()[..., None]
    codes = (groups / factors).to(torch.float8_e4m3fn)
    plain = partial(quantise, (codes.float() * factors).bfloat16().flatten(1), counts)
    return partial(quantise, codes.flatten(1), counts, input_scales=scales), plain


def compare(new: Call, plain: Call, rounds: int) -> tuple[float, float]:
    """The plain path's seconds, and the new path's over those."""
    for ours, theirs in zip(*([*outs, *scales] for outs, scales in (new(), plain())), strict=True):
        if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
            raise SystemExit("the two paths compute different things")
    timings = time_in_turns({"new": new, "plain": plain}, rounds, torch.device("cpu"))
    return timings.median("plain"), timings.ratio("new", to="plain")


def main() -> int:
    levels = CpuBackend().isas()
    parser = Parser(description=__doc__)
    parser.add_argument("--levels", nargs="+", choices=levels, default=[CpuBackend().isa])
    parser.add_argument("--rounds", type=count_up_to(1000), default=21)
    options = parser.parse_args()
    set_up_gate()
    torch.manual_seed(0)
    title = f"Time over the plain path's; {cpu_model()}, {torch.get_num_threads()} threads"
    table, worst = Table("x", "experts", "level", "plain ms", *INPUTS, title=title), 0.0
    for tokens, columns, experts in SHAPES:
        x = torch.randn(tokens, columns).bfloat16()
        pairs = [unpadded_and_plain(x, experts)]
        pairs += [fp8_and_plain(x, experts, d) for d in (torch.float32, torch.float8_e8m0fnu)]
        for level in options.levels:
            with route_cpu_tensors(CpuBackend(level)):
                seconds, ratios = zip(*(compare(*p, options.rounds) for p in pairs), strict=True)
            figures = (f"{figure:.2f}" for figure in (seconds[-1] * 1e3, *ratios))
            table.add_row(f"{tokens} x {columns}", str(experts), level, *figures)
            worst = max(worst, *ratios)
    Console(width=max(Console().width, 100)).print(table, f"Worst {worst:.2f}; target {TARGET}")
    return int(worst > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
