"""The peak memory of loading a bf16 checkpoint as int8, on random weights.

python benchmarks/int8_loading.py
"""

import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

import prefillkit

_MIB = 1 << 20


def save(folder: str) -> None:
    """Qwen3.5-35B-A3B's layers, with fewer of them, of their experts and of the vocabulary."""
    settings: dict[str, Any] = {"num_hidden_layers": 8, "num_experts": 16, "vocab_size": 4096}
    with torch.device("meta"):
        model: Any = Qwen3_5MoeForCausalLM(Qwen3_5MoeTextConfig(**settings)).bfloat16()
    block = torch.randn(1 << 16, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.view(-1).copy_(block.repeat(weight.numel() // len(block) + 1)[: weight.numel()])
    model.save_pretrained(folder)


def resident(field: str) -> int:
    """Mapped pages of files count too."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def load(folder: str) -> tuple[int, int]:
    config, before = prefillkit.Int8Config(), resident("VmRSS")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    return sum(each.nbytes for each in model.state_dict().values()), resident("VmHWM") - before


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        floats = sum(file.stat().st_size for file in Path(folder).iterdir())
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            held, peak = fresh.submit(load, folder).result()
    print(f"MiB: checkpoint {floats // _MIB}, int8 model {held // _MIB}, peak {peak // _MIB}")


if __name__ == "__main__":
    main()
