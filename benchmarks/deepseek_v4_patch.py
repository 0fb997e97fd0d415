"""Stock transformers beside `prefillkit.patch`, on two layers at V4-Flash's widths.

The weights are random, in bf16, and the patched model's 256 experts are the same ones in FP4. Stock
gets the prompt in chunks of each size, and the patched model whole.
"""

import argparse
import time
from typing import Any

import torch
from context_parallel import prefill, prompt
from deepseek_v4_experts import BF16, CPU, build
from large_weights import fill
from parallel.models import VOCABULARY
from qwen_patch import peak_mib, share_weights
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, DeepseekV4Config

import prefillkit
from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import warm_heap
from prefillkit.models.checkpoints.config import compute_buffers


def models(expert_width: int) -> tuple[Any, Any]:
    """A layer of each ratio. Flash's widths are the config's defaults."""
    settings: dict[str, Any] = {"compress_ratios": [4, 128], "moe_intermediate_size": expert_width}
    settings |= {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_hash_layers": 0}
    config = DeepseekV4Config(**settings)
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(config, dtype=BF16)  # type: ignore[no-untyped-call]
    compute_buffers(stock, CPU)
    blocks = [layer.mlp for layer in stock.model.layers]
    for block in blocks:
        del block.experts
    state = {name: torch.zeros_like(t, device=CPU) for name, t in stock.state_dict().items()}
    for name, tensor in state.items():
        if tensor.dim() > 1:
            fill(tensor)
        elif not name.endswith("bias"):
            tensor.fill_(1)
    stock.load_state_dict(state, assign=True)
    patched, (floats, packed) = share_weights(stock.eval()), build(stock.config)
    for block, layer in zip(blocks, patched.model.layers, strict=True):
        block.experts, layer.mlp.experts = floats, packed
    return stock, prefillkit.patch(patched)


def run(model: Any, ids: torch.Tensor, chunk_size: int) -> tuple[float, float]:
    """Seconds, and MiB at the peak. Beside operations this large, counting takes no time."""
    seconds = []

    def timed() -> None:
        start = time.perf_counter()
        prefill(model, ids, chunk_size)
        seconds.append(time.perf_counter() - start)

    peak = peak_mib(timed)
    return seconds[0], peak


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--expert-width", type=int, default=2048)
    parser.add_argument("--chunk-sizes", type=int, nargs="+", default=[256, 512, 1024])
    options = parser.parse_args()
    warm_heap()
    torch.manual_seed(0)
    (stock, patched), ids = models(options.expert_width), prompt(options.tokens)
    for model in (stock, patched):
        prefill(model, ids[:, :16], 16)
    title = f"{options.tokens} tokens, {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("stock's chunks", "stock (s)", "patched (s)", "speed-up", "peak MiB", title=title)
    ours, our_peak = run(patched, ids, options.tokens)
    for size in options.chunk_sizes:
        theirs, their_peak = run(stock, ids, size)
        cells = f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"
        table.add_row(str(size), *cells, f"{their_peak:.0f}, {our_peak:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
