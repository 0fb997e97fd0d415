"""Load and run a random packed checkpoint of V4-Flash's true widths, and report each rank's memory.

A rank's share is the bytes of the files that it keeps: its experts, its TP slices, and all of every
tensor that is not cut. A peak is how far resident memory rises, mapped files included, over what
the process held after its imports.
"""

import argparse
import json
import math
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from parallel.ranks import on_ranks
from safetensors.torch import save_file
from torch import Tensor
from transformers import DeepseekV4Config, DynamicCache

import prefillkit.distributed.splitting.deepseek_v4
import prefillkit.distributed.splitting.loader  # noqa: F401 (so that no import counts as loading)
from prefillkit.bench.flags import count_up_to
from prefillkit.distributed import from_pretrained, init_mesh

FLASH: Any = DeepseekV4Config()  # transformers' defaults are Flash's widths.
RATIOS = [0, 0] + [4, 128] * 20 + [4]
HASH_LAYERS = 3
FP8, FP4, E8M0 = torch.float8_e4m3fn, torch.int8, torch.float8_e8m0fnu
CUT_BY_TP = re.compile(r"^head\.|attn\.(wq_b|wo_a|wo_b|attn_sink)|shared_experts")
GIB = 2**30

Entry = tuple[str, torch.dtype, tuple[int, ...]]


def quantized(name: str, rows: int, columns: int, dtype: torch.dtype = FP8) -> Iterator[Entry]:
    is_fp4 = dtype == FP4
    yield f"{name}.weight", dtype, (rows, columns // 2 if is_fp4 else columns)
    yield f"{name}.scale", E8M0, (rows, columns // 32) if is_fp4 else (rows // 128, columns // 128)


def mlp(name: str, dtype: torch.dtype) -> Iterator[Entry]:
    shape = FLASH.moe_intermediate_size, FLASH.hidden_size
    for matrix, (rows, columns) in {"w1": shape, "w3": shape, "w2": shape[::-1]}.items():
        yield from quantized(f"{name}.{matrix}", rows, columns, dtype)


def compressor(name: str, ratio: int, size: int) -> Iterator[Entry]:
    width = 2 * size if ratio == 4 else size
    yield f"{name}.ape", torch.float32, (ratio, width)
    yield f"{name}.norm.weight", torch.bfloat16, (size,)
    for matrix in ("wkv", "wgate"):
        yield f"{name}.{matrix}.weight", torch.bfloat16, (width, FLASH.hidden_size)


def hyper_connection(name: str, outputs: int, scales: int) -> Iterator[Entry]:
    yield f"{name}_fn", torch.float32, (outputs, FLASH.hc_mult * FLASH.hidden_size)
    yield f"{name}_base", torch.float32, (outputs,)
    yield f"{name}_scale", torch.float32, (scales,)


def layer(index: int, experts: int) -> Iterator[Entry]:
    c, hidden, ratio = FLASH, FLASH.hidden_size, RATIOS[index]
    heads, groups = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
    yield from quantized("attn.wq_a", c.q_lora_rank, hidden)
    yield from quantized("attn.wq_b", heads, c.q_lora_rank)
    yield from quantized("attn.wkv", c.head_dim, hidden)
    yield from quantized("attn.wo_a", groups, heads // c.o_groups)
    yield from quantized("attn.wo_b", hidden, groups)
    yield "attn.attn_sink", torch.float32, (c.num_attention_heads,)
    norms = {"attn.q": c.q_lora_rank, "attn.kv": c.head_dim, "attn": hidden, "ffn": hidden}
    yield from ((f"{name}_norm.weight", torch.bfloat16, (size,)) for name, size in norms.items())
    if ratio:
        yield from compressor("attn.compressor", ratio, c.head_dim)
    if ratio == 4:
        yield from compressor("attn.indexer.compressor", ratio, c.index_head_dim)
        yield from quantized("attn.indexer.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
        yield "attn.indexer.weights_proj.weight", torch.bfloat16, (c.index_n_heads, hidden)
    for name in ("hc_attn", "hc_ffn"):
        yield from hyper_connection(name, (2 + c.hc_mult) * c.hc_mult, 3)
    yield "ffn.gate.weight", torch.bfloat16, (experts, hidden)
    if index < HASH_LAYERS:
        yield "ffn.gate.tid2eid", torch.int64, (c.vocab_size, c.num_experts_per_tok)
    else:
        yield "ffn.gate.bias", torch.float32, (experts,)
    yield from mlp("ffn.shared_experts", FP8)
    for number in range(experts):
        yield from mlp(f"ffn.experts.{number}", FP4)


def shards(layers: int, experts: int) -> Iterator[list[Entry]]:
    table = FLASH.vocab_size, FLASH.hidden_size
    yield [("embed.weight", torch.bfloat16, table)]
    for index in range(layers):
        yield [(f"layers.{index}.{name}", *rest) for name, *rest in layer(index, experts)]  # type: ignore[misc]
    norm = "norm.weight", torch.bfloat16, table[1:]
    yield [("head.weight", torch.bfloat16, table), norm, *hyper_connection("hc_head", 4, 1)]


def random_tensor(entry: Entry, experts: int) -> Tensor:
    """Weights have a deviation near 0.02. A large one repeats a random run, to be quick."""
    name, dtype, shape = entry
    if dtype == torch.int64:
        return torch.rand(shape[0], experts).topk(shape[1]).indices
    size = math.prod(shape)
    count = min(size, 2**16 + 1)
    if dtype == FP4:
        run = torch.randint(-128, 128, (count,))
    elif dtype == E8M0:
        run = 2.0 ** torch.randint(-7, -5, (count,)) / (2 if ".experts." in name else 1)
    else:
        is_gain = name.endswith(("norm.weight", "_scale"))
        run = torch.randn(count) * (1.5 if dtype == FP8 else 0.02) + is_gain
    return run.to(dtype).view(torch.uint8).repeat(-(-size // count)).view(dtype)[:size].view(shape)


def write_checkpoint(folder: Path, layers: int, experts: int) -> None:
    """One shard is in memory at a time."""
    places: dict[str, str] = {}
    for number, entries in enumerate(shards(layers, experts), start=1):
        file = f"model-{number:05}-of-{layers + 2:05}.safetensors"
        save_file({entry[0]: random_tensor(entry, experts) for entry in entries}, folder / file)
        places |= {entry[0]: file for entry in entries}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = {
        "model_type": "deepseek_v4",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "n_routed_experts": experts,
        "compress_ratios": RATIOS[:layers],
        "num_hash_layers": HASH_LAYERS,
        "expert_dtype": "fp4",
        "quantization_config": scheme,
    }
    (folder / "config.json").write_text(json.dumps(config))


def share_of(options: argparse.Namespace, rank: int, ranks: int, tp_size: int) -> int:
    """Counted from the files' layout, not from what the loader holds."""
    total = 0
    for entries in shards(options.layers, options.experts):
        for name, dtype, shape in entries:
            size = math.prod(shape) * dtype.itemsize
            if expert := re.search(r"\.experts\.(\d+)", name):
                total += size * (int(expert[1]) % ranks == rank)
            else:
                total += size // (tp_size if CUT_BY_TP.search(name) else 1)
    return total


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def load_and_run(folder: Path, options: argparse.Namespace) -> str:
    mesh = init_mesh(cp_size=options.ranks // options.tp)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.perf_counter()
    model = from_pretrained(folder, mesh, expert_parallel=True)
    loading, loaded = memory("VmHWM") - before, time.perf_counter()

    prompt = torch.randint(FLASH.vocab_size, (1, options.tokens), generator=torch.manual_seed(0))
    cache = DynamicCache(config=model.config)
    logits = model(prompt, cache=cache, logits_to_keep=1).logits
    prefilled = time.perf_counter()
    for _ in range(options.steps):
        token = logits.argmax(-1)
        dist.broadcast(token, 0)
        logits = model(token, cache=cache).logits
    step, running = (time.perf_counter() - prefilled) / options.steps, memory("VmHWM") - before
    if not logits.isfinite().all():
        raise RuntimeError("the logits are not finite")

    share = share_of(options, dist.get_rank(), options.ranks, options.tp)
    return (
        f"rank {dist.get_rank()}: share {share / GIB:.2f} GiB, imports {before / GIB:.2f} GiB; "
        f"peak {loading / GIB:.2f} GiB loading ({loading / share:.3f}x), "
        f"{running / GIB:.2f} GiB running ({running / share:.3f}x); load {loaded - start:.1f} s, "
        f"{options.tokens} tokens {prefilled - loaded:.1f} s, a decode step {step:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=count_up_to(len(RATIOS)), default=4)
    parser.add_argument("--experts", type=count_up_to(FLASH.n_routed_experts), default=32)
    parser.add_argument("--ranks", type=count_up_to(256), default=2)
    parser.add_argument("--tp", type=count_up_to(8), default=1, help="the other ranks go to CP")
    parser.add_argument("--tokens", type=count_up_to(2**20), default=256)
    parser.add_argument("--steps", type=count_up_to(4096), default=8, help="of decode")
    parser.add_argument("--folder", type=Path, help="where to write the checkpoint for the run")
    options = parser.parse_args()
    if options.experts < FLASH.num_experts_per_tok:
        parser.error(f"--experts must be at least {FLASH.num_experts_per_tok}")
    if options.ranks % options.tp or FLASH.o_groups % options.tp:
        parser.error(f"--tp must divide --ranks and {FLASH.o_groups}")
    if options.folder and not options.folder.is_dir():
        parser.error(f"there is no folder {options.folder}")

    size = share_of(options, 0, 1, 1)
    print(f"{options.layers} layers of {options.experts} experts: {size / GIB:.2f} GiB, random")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        if shutil.disk_usage(name).free < size:
            parser.error("the checkpoint does not fit on the disk: choose another --folder")
        # In a process of its own, so that the ranks inherit no freed memory to reuse.
        on_ranks(1, write_checkpoint, Path(name), options.layers, options.experts)
        print(*on_ranks(options.ranks, load_and_run, Path(name), options), sep="\n")


if __name__ == "__main__":
    main()
