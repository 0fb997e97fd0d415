"""One random Qwen3.5 of four layers, in each engine's format. A file is written once and kept."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..ggml_graph import llama_cpp_home

WIDTHS: dict[str, dict[str, Any]] = {
    "0.8B": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "9B": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
}
MOST_TOKENS = 262144
#: The weights repeat one block of random numbers. Its length is prime, so that no two rows agree.
_BLOCK = 1_000_003
_WEIGHTS = "model.safetensors"
_FLOAT_IN_W8A8 = ("lm_head", "embed_tokens", "in_proj_a", "in_proj_b", "conv1d")


def bf16(home: Path, widths: str, vocabulary: int) -> Path:
    def write(folder: Path) -> None:
        from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

        config = Qwen3_5TextConfig(
            **WIDTHS[widths],
            architectures=["Qwen3_5ForCausalLM"],
            dtype="bfloat16",
            vocab_size=vocabulary,
            num_hidden_layers=4,
            head_dim=256,
            linear_num_key_heads=16,
            max_position_embeddings=MOST_TOKENS,
            tie_word_embeddings=False,
        )
        config.save_pretrained(folder)
        with torch.device("meta"):
            shapes = Qwen3_5ForCausalLM(config).state_dict()
        torch.manual_seed(0)
        save_file({name: _random(name, shapes[name].shape) for name in shapes}, folder / _WEIGHTS)

    return _once(home / f"{widths}-{vocabulary}", write)


def _random(name: str, shape: torch.Size) -> Tensor:
    """Decay is slow and attention sharp, so that an engine which forgot the past would disagree."""
    if len(shape) == 1:
        centres = {"A_log": -4, "linear_attn.norm": 1, "q_norm": 2}
        centre = next((value for part, value in centres.items() if part in name), 0)
        return torch.normal(centre, 0.1, shape).bfloat16()
    block: Tensor = (torch.randn(min(_BLOCK, shape.numel())) * shape[-1] ** -0.5).bfloat16()
    return block.repeat(shape.numel() // len(block) + 1)[: shape.numel()].view(shape)


def w8a8(source: Path) -> Path:
    """For compressed-tensors: a scale for each row of a weight, and for each token."""

    def write(folder: Path) -> None:
        weights = load_file(source / _WEIGHTS)
        for name, weight in list(weights.items()):
            if weight.ndim == 2 and name.split(".")[-2] not in _FLOAT_IN_W8A8:
                scale = weight.abs().amax(1, keepdim=True).float() / 127
                weights[name], weights[f"{name}_scale"] = (weight / scale).round().char(), scale
        save_file(weights, folder / _WEIGHTS)
        int8 = {"num_bits": 8, "type": "int", "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": int8 | {"strategy": "channel", "dynamic": False},
            "input_activations": int8 | {"strategy": "token", "dynamic": True},
        }
        config = json.loads((source / "config.json").read_text())
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"all": scheme},
            "ignore": [f"re:.*{name}" for name in _FLOAT_IN_W8A8],
        }
        (folder / "config.json").write_text(json.dumps(config))

    return _once(source.with_name(f"{source.name}-W8A8"), write)


def gguf(source: Path, kind: str) -> Path:
    """By llama.cpp's own converter, less the tokenizer."""

    def write(folder: Path) -> None:
        sys.path[:0] = [str(llama_cpp_home() / "source" / part) for part in ("", "gguf-py")]
        from conversion import get_model_class  # type: ignore[import-not-found]
        from gguf import LlamaFileType  # type: ignore[import-not-found]

        file_type, converter = (
            LlamaFileType[f"MOSTLY_{kind}"],
            get_model_class("Qwen3_5ForCausalLM"),
        )
        converter.no_mtp = True
        model = converter(source, file_type, folder / "model.gguf")
        model.set_vocab = model._set_vocab_none
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
        model.write()

    return _once(source.with_name(f"{source.name}-{kind}"), write) / "model.gguf"


def _once(folder: Path, write: Callable[[Path], None]) -> Path:
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.{os.getpid()}")
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder
