"""A random checkpoint of V4-Flash's true widths, packed as DeepSeek publishes it."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import DeepseekV4Config

FLASH: Any = DeepseekV4Config()  # transformers' defaults are Flash's widths.
RATIOS = [0, 0] + [4, 128] * 20 + [4]
HASH_LAYERS = 3
FP8, FP4, E8M0 = torch.float8_e4m3fn, torch.int8, torch.float8_e8m0fnu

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


def first_ranks_share(layers: int, experts: int, ranks: int) -> int:
    """With `expert_parallel`. It is counted from the files' layout, not from the loader's."""
    return sum(
        math.prod(shape) * dtype.itemsize
        for entries in shards(layers, experts)
        for name, dtype, shape in entries
        if not (expert := re.search(r"\.experts\.(\d+)", name)) or int(expert[1]) % ranks == 0
    )
