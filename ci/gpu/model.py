"""Tasks that run a patched Qwen3.5 in bf16, on random weights: prefill, decode and a training step.

The truth is the stock model in fp32. The patched one may be a little further from it than the stock
one is in bf16.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import prefillkit
from prefillkit.models.versions import NEWEST_TESTED, OLDEST, series

from ..gates.targets import Target
from . import clock
from .tasks import LONG_SECONDS, Row, Task, skipped

#: Of the stock model's own error.
_MOST_ERROR = 1.5
_DECODED = 3
_PREFILL = ("pk_conv1d_qkv", "pk_gated_delta_chunk", "pk_private_gated_norm")


@dataclass(frozen=True)
class Sizes:
    """Qwen3.5-0.8B's layers."""

    tokens: int = 2048
    hidden: int = 1024
    heads: int = 16
    layers: tuple[str, ...] = (*["linear_attention"] * 3, "full_attention")


def _stock(sizes: Sizes, device: torch.device) -> Any:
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
    return model.to(device, torch.bfloat16)


@torch.no_grad()
def _prefill(model: Any, ids: Tensor) -> list[Tensor]:
    return [model(ids).logits]


@torch.no_grad()
def _decode(model: Any, ids: Tensor) -> list[Tensor]:
    from prefillkit.models.caches import CACHE_KEYWORD

    cache = {CACHE_KEYWORD: model(ids[:, :-_DECODED], use_cache=True)[CACHE_KEYWORD]}
    steps = ids[:, -_DECODED:].unsqueeze(2).unbind(1)
    return [torch.cat([model(step, **cache).logits for step in steps])]


def _training(model: Any, ids: Tensor) -> list[Tensor]:
    """The gradients of each layer's mixer together, and of the rest together."""
    model.train().zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    groups: dict[str, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        group = name.rpartition("linear_attn")[0]
        groups.setdefault(group, []).append(parameter.grad.flatten())
    return [torch.cat(gradients) for gradients in groups.values()]


def _errors(results: list[Tensor], truths: list[Tensor]) -> Tensor:
    pairs = zip(results, truths, strict=True)
    return torch.stack([(result - truth).norm() / truth.norm() for result, truth in pairs])


def _compare(
    use: Callable[[Any, Tensor], list[Tensor]],
    entries: tuple[str, ...],
    target: Target,
    sizes: Sizes,
) -> Row:
    stock = _stock(sizes, target.device)
    ids = torch.randint(sizes.hidden, (1, sizes.tokens), device=target.device)
    truths = use(copy.deepcopy(stock).float(), ids)
    allowed = _errors(use(stock, ids), truths)
    with target.running():
        patched = prefillkit.patch(copy.deepcopy(stock))
        with mock.patch.object(target.backend, "launch", wraps=target.backend.launch) as launch:
            errors = _errors(use(patched, ids), truths)
        ran = {call.args[0] for call in launch.call_args_list}
        if unfused := [entry for entry in entries if entry not in ran]:
            return {"status": "failed", "detail": f"the model never called {', '.join(unfused)}"}
        ratio = float((errors / allowed).max())
        detail = f"its error is {ratio:.2f} times the stock model's"
        if not ratio <= _MOST_ERROR:
            return {"status": "failed", "detail": f"{detail}, expected at most {_MOST_ERROR}"}
        models = {"patched": patched, "stock": stock}
        times = clock.device_microseconds({n: partial(use, m, ids) for n, m in models.items()})
    detail += "".join(f", {name} {time / 1e3:.1f} ms" for name, time in times.items())
    return {"status": "passed", "detail": detail, "error_ratio": ratio, "microseconds": times}


def _why_not() -> str | None:
    if not (found := next(iter(metadata.distributions(name="transformers")), None)):
        return "transformers is not installed, so no model ran"
    # `patch` tries a newer one on the CPU kernels first, and those are not built here.
    if not series(OLDEST) <= series(found.version) <= series(NEWEST_TESTED):
        return f"transformers is {found.version}, expected {OLDEST} to {NEWEST_TESTED}"
    return None


def model_tasks(target: Target, sizes: Sizes) -> Iterator[Task]:
    reason = _why_not()
    for name, use, entries in (
        ("prefill", _prefill, _PREFILL),
        ("prefill-then-decode", _decode, (*_PREFILL, "pk_gated_delta_update")),
        ("training", _training, _PREFILL),
    ):
        run = partial(skipped, reason) if reason else partial(_compare, use, entries, target, sizes)
        yield Task(f"model/{name}", "model", run, LONG_SECONDS)
