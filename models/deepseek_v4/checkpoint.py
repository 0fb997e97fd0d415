"""Reads the MTP layer from a safetensors checkpoint in DeepSeek's layout."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

_PREFIX = "mtp.0."
# DeepSeek's conversion script drops these copies of the target's embedding and output head.
_SHARED = re.compile(r"(emb|embed)\..*|head\.weight")
_OUTSIDE_LAYER = re.compile(r"(enorm|hnorm|e_proj|h_proj|norm)\.weight")
_EXPERT = re.compile(r"ffn\.experts\.(\d+)\.(w[123])\.weight")


def read_mtp_weights(
    name_or_folder: str | os.PathLike[str], dtype: torch.dtype, revision: str | None
) -> dict[str, Tensor]:
    """MtpDraft's state dict. FP8 and FP4 weights are dequantized to `dtype`."""
    stored = _read(name_or_folder, revision)
    if not stored:
        raise ValueError(
            f"{name_or_folder} has no {_PREFIX}* weights; "
            "transformers drops them from a checkpoint that it saves"
        )
    weights = _dequantized(stored, dtype)
    experts = _pop_experts(weights)
    return {_renamed(name): tensor for name, tensor in weights.items()} | experts


def _read(source: str | os.PathLike[str], revision: str | None) -> dict[str, Tensor]:
    def fetch(file: str, required: bool = True) -> Any:
        return cached_file(
            source, file, revision=revision, _raise_exceptions_for_missing_entries=required
        )

    files = {SAFE_WEIGHTS_NAME}
    if index := fetch(SAFE_WEIGHTS_INDEX_NAME, required=False):
        weight_map = json.loads(Path(index).read_text())["weight_map"]
        files = {file for name, file in weight_map.items() if name.startswith(_PREFIX)}

    stored = {}
    for file in sorted(files):
        with safe_open(fetch(file), framework="pt") as shard:
            for name in shard.keys():  # noqa: SIM118 (a shard is not a dict)
                short = name.removeprefix(_PREFIX)
                if name.startswith(_PREFIX) and not _SHARED.fullmatch(short):
                    stored[short] = shard.get_tensor(name)
    return stored


def _dequantized(stored: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    weights = {name: tensor for name, tensor in stored.items() if not name.endswith(".scale")}
    dequantizer = Fp8Dequantize(None)  # type: ignore[no-untyped-call]
    for name, tensor in weights.items():
        if tensor.element_size() > 1:
            continue
        scale_name = name.removesuffix("weight") + "scale"
        if scale_name not in stored:
            raise ValueError(f"{_PREFIX}{name} is {tensor.dtype}, but has no {_PREFIX}{scale_name}")
        weights[name] = dequantizer._dequantize_one(tensor, stored[scale_name], dtype)
    return weights


def _pop_experts(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Take out the routed experts, and stack them as transformers holds them."""
    indices = [int(match[1]) for name in weights if (match := _EXPERT.fullmatch(name))]

    def stack(matrix: str) -> Tensor:
        names = [f"ffn.experts.{i}.{matrix}.weight" for i in range(max(indices, default=0) + 1)]
        if missing := [name for name in names if name not in weights]:
            raise ValueError(f"the checkpoint lacks {_PREFIX}{missing[0]}")
        return torch.stack([weights.pop(name) for name in names])

    return {
        "layers.0.mlp.experts.gate_up_proj": torch.cat([stack("w1"), stack("w3")], dim=1),
        "layers.0.mlp.experts.down_proj": stack("w2"),
    }


def _renamed(name: str) -> str:
    """The layer and `hc_head` are named as the target's are, so transformers' rules apply."""
    if _OUTSIDE_LAYER.fullmatch(name):
        return name
    if not name.startswith("hc_head"):
        name = f"layers.0.{name}"
    for rule in get_checkpoint_conversion_mapping("deepseek_v4"):  # type: ignore[no-untyped-call]
        if isinstance(rule, WeightRenaming):
            name, _ = rule.rename_source_key(name)
    return name
