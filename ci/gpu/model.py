"""Tasks that run a patched Qwen3.5 on random weights: prefill, decode and a training step."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import prefillkit
from prefillkit.models.versions import OLDEST

from ..gates.targets import Target
from . import comparison
from .tasks import LONG_SECONDS, Row, Task, skipped

_CONVOLUTION, _NORM = "pk_conv1d_qkv", "pk_private_gated_norm"
_USES = {
    "prefill": (comparison.prefill, (_CONVOLUTION, "pk_gated_delta_chunk", _NORM)),
    "decode": (comparison.decode, (_CONVOLUTION, "pk_gated_delta_update", _NORM)),
    # What has no backward kernel runs the stock code.
    "training": (comparison.training, ()),
}


@dataclass(frozen=True)
class Sizes:
    """Qwen3.5-0.8B's layers."""

    tokens: int = 2048
    hidden: int = 1024
    heads: int = 16
    layers: tuple[str, ...] = (*["linear_attention"] * 3, "full_attention")


def _stock(sizes: Sizes) -> Any:
    import transformers

    cls: Any = transformers.Qwen3_5ForCausalLM
    config = cls.config_class(
        vocab_size=sizes.hidden,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.hidden * 7 // 2,
        num_hidden_layers=len(sizes.layers),
        layer_types=list(sizes.layers),
        num_attention_heads=max(1, sizes.heads // 2),
        num_key_value_heads=max(1, sizes.heads // 8),
        linear_num_key_heads=sizes.heads,
        linear_num_value_heads=sizes.heads,
    )
    torch.manual_seed(0)
    model = cls(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # Heads that remember for hundreds of tokens, so that a broken state shows.
            parameter.data = torch.logspace(-3, 0, len(parameter)).log()
    return model.to(torch.bfloat16)


def _compare(name: str, target: Target, sizes: Sizes, oldest: str) -> Row:
    if reason := comparison.lacking_transformers(oldest):
        return skipped(reason)
    # The truth stays on the CPU, where no library for GPUs can take part in it.
    truth = copy.deepcopy(stock := _stock(sizes)).float()
    ours = prefillkit.patch(copy.deepcopy(stock.to(target.device)))
    (use, entries), ids = _USES[name], torch.randint(sizes.hidden, (1, sizes.tokens))
    return comparison.Models(truth, stock, ours).compare(use, ids, entries, target)


def model_tasks(target: Target, sizes: Sizes, oldest: str = OLDEST) -> Iterator[Task]:
    for name in _USES:
        run = partial(_compare, name, target, sizes, oldest)
        yield Task(f"model/{name}", "model", run, LONG_SECONDS)
