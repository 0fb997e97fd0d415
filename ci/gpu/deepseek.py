"""Tasks that run DeepSeek-V4 on random weights: patched, and loaded with its weights packed."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import prefillkit
from prefillkit.models.deepseek_v4 import OLDEST_TRANSFORMERS

from ..gates.targets import Target
from . import comparison
from .tasks import LONG_SECONDS, Row, Task, skipped

#: Twice as many entries as the indexer chooses.
TOKENS = 4096
#: transformers' defaults are V4-Flash's widths.
CONFIG: dict[str, Any] = {
    "vocab_size": 1024,
    "num_hidden_layers": 3,
    "layer_types": [
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ],
    # With a learned router, one near tie would outweigh every rounding of a decode step.
    "mlp_layer_types": ["hash_moe"] * 3,
    "n_routed_experts": 8,
}
_PATCHED = (
    "pk_sparse_attention",
    "pk_index_topk",
    "pk_private_hyper_collapse",
    "pk_private_hyper_expand",
)
_PACKED = (*_PATCHED, "pk_private_linear", "pk_private_routed_experts")


@cache
@torch.no_grad()
def _weights() -> tuple[Any, dict[str, Tensor]]:
    """The stock model on the CPU, and a packed checkpoint of the very same values."""
    import transformers

    from .packed_checkpoint import IN_FP8, quantized, under_deepseeks_names

    torch.manual_seed(0)
    cls: Any = transformers.DeepseekV4ForCausalLM
    model = cls(cls.config_class(**CONFIG)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules_strict):
            parameter.data = parameter.data.bfloat16()
    stored = under_deepseeks_names(model)
    for name, tensor in list(stored.items()):
        if name.endswith("tid2eid"):
            order = torch.rand(len(tensor), model.config.n_routed_experts).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
        elif (is_routed := ".experts." in name) or IN_FP8.search(name):
            pair = quantized(tensor, "fp4" if is_routed else "fp8", torch.float8_e8m0fnu)
            stored[name], stored[name.replace(".weight", ".scale")] = pair
    return model, stored


@contextmanager
def _patched(device: torch.device) -> Iterator[Any]:
    yield prefillkit.patch(copy.deepcopy(_weights()[0]).to(device))


@contextmanager
def _packed(device: torch.device) -> Iterator[Any]:
    from prefillkit.distributed import from_pretrained, init_mesh

    from .packed_checkpoint import save

    model, stored = _weights()
    config = model.config.to_dict() | {"dtype": "bfloat16", "expert_dtype": "fp4"}
    backend = dist.get_default_backend_for_device(device)
    with tempfile.TemporaryDirectory() as folder:
        save(checkpoint := Path(folder, "checkpoint"), stored, config)
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        try:
            yield from_pretrained(checkpoint, init_mesh(device_type=device.type))
        finally:
            dist.destroy_process_group()


def _compare(is_packed: bool, use: comparison.Use, target: Target) -> Row:
    if reason := comparison.lacking_transformers(OLDEST_TRANSFORMERS):
        return skipped(reason)
    stock = copy.deepcopy(_weights()[0]).to(target.device)
    ids = torch.randint(stock.config.vocab_size, (1, TOKENS), generator=torch.manual_seed(0))
    with (_packed if is_packed else _patched)(target.device) as ours:
        models = comparison.Models(copy.deepcopy(stock).float(), stock, ours, not is_packed)
        return models.compare(use, ids, _PACKED if is_packed else _PATCHED, target)


def deepseek_tasks(target: Target) -> Iterator[Task]:
    for kind, use in product(("patched", "packed"), (comparison.prefill, comparison.decode)):
        run = partial(_compare, kind == "packed", use, target)
        yield Task(f"{kind}/{use.__name__}", kind, run, LONG_SECONDS)
