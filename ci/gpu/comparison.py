"""A model of ours beside the stock one, in bf16: how far each is from the truth, and its cost.

The truth is the stock model in fp32. Ours may be a little further from it than the stock one is.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from prefillkit.models.versions import series

from ..gates.targets import Target
from . import costs
from .tasks import Row, skipped

#: Of the stock model's own error, and of its time.
_MOST_ERROR, _MOST_TIME = 1.5, 1.1
_DECODED = 8

Call = Callable[[], list[Tensor]]
#: Prepares a model for these tokens. It gives a call, whose first results are the ones that count.
Use = Callable[[Any, Tensor], Call]


def prefill(model: Any, ids: Tensor) -> Call:
    return torch.no_grad()(lambda: [model.eval()(ids).logits])


def decode(model: Any, ids: Tensor) -> Call:
    """A few steps after a prefill. Each call goes on from the last."""
    from prefillkit.models.caches import CACHE_KEYWORD

    with torch.no_grad():
        cache = {CACHE_KEYWORD: model.eval()(ids[:, :-_DECODED], use_cache=True)[CACHE_KEYWORD]}
    steps = ids[:, -_DECODED:].unsqueeze(2).unbind(1)
    return torch.no_grad()(lambda: [torch.cat([model(step, **cache).logits for step in steps])])


def training(model: Any, ids: Tensor) -> Call:
    """It gives the gradients of each layer's mixer together, and of the rest together."""

    def step() -> list[Tensor]:
        model.train().zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        groups: dict[str, list[Tensor]] = {}
        for name, parameter in model.named_parameters():
            group = name.rpartition("linear_attn")[0]
            groups.setdefault(group, []).append(parameter.grad.flatten())
        return [torch.cat(gradients) for gradients in groups.values()]

    return step


def lacking_transformers(oldest: str) -> str | None:
    if not (found := next(iter(metadata.distributions(name="transformers")), None)):
        return "transformers is not installed, so no model ran; see --wheels"
    if series(found.version) < series(oldest):
        return f"transformers is {found.version}, expected {oldest} or later; see --wheels"
    return None


def _errors(results: list[Tensor], truths: list[Tensor]) -> Tensor:
    pairs = zip(results, truths, strict=True)
    return torch.stack(
        [(result.to(truth) - truth).norm() / truth.norm() for result, truth in pairs]
    )


def _entries_called(call: Call, target: Target) -> set[str]:
    with ExitStack() as stack:
        runs = [
            stack.enter_context(mock.patch.object(backend, "run", wraps=backend.run))
            for backend in filter(None, (target.backend, target.triton))
        ]
        call()
    return {each.args[0] for run in runs for each in run.call_args_list}


def library_refusal(error: RuntimeError) -> str | None:
    """flash-linear-attention does not train on Hopper with a Triton that miscompiles it."""
    if "produces incorrect results" in str(error):
        return f"flash-linear-attention refuses to run here: {error}"
    return None


def measured(calls: Mapping[str, Call], refusal: str | None) -> Row:
    """After a refusal, ours has nothing to stand beside, and the step cannot count as passed."""
    found = costs.measure(calls)
    parts = [*(f"{name} {cost}" for name, cost in found.items()), *filter(None, [refusal])]
    return {
        **(skipped(refusal, is_essential=True) if refusal else {"status": "passed"}),
        "detail": "; ".join(parts),
        "costs": {name: asdict(cost) for name, cost in found.items()},
    }


@dataclass(frozen=True)
class Models:
    truth: Any
    stock: Any
    ours: Any
    #: Whether ours fails if it is slower. Packed weights may pay for their size.
    must_keep_up: bool = True

    def compare(self, use: Use, ids: Tensor, entries: Collection[str], target: Target) -> Row:
        """`entries` are the entry points that ours must call."""
        truths = use(self.truth, ids.to(self.truth.device))()
        ids, calls, refusal = ids.to(target.device), {}, None
        try:
            usual = (stock := use(self.stock, ids))()
            calls["stock"] = stock
        except RuntimeError as error:
            if not (refusal := library_refusal(error)):
                raise
            usual = use(self.stock.cpu(), ids.cpu())()
        calls = {"prefillkit": (ours := use(self.ours, ids)), **calls}
        ratio = float((_errors(ours(), truths) / _errors(usual, truths)).max())
        # In a later call, since the first also has those that check the kernels.
        if unused := sorted({*entries} - _entries_called(ours, target)):
            return {"status": "failed", "detail": f"the model never called {', '.join(unused)}"}
        detail = f"its error is {ratio:.2f} times the stock model's"
        if not ratio <= _MOST_ERROR:
            return {"status": "failed", "detail": f"{detail}, expected at most {_MOST_ERROR}"}
        row: Row = {**measured(calls, refusal), "error_ratio": ratio}
        row["detail"] = f"{detail}; {row['detail']}"
        times = {name: cost["milliseconds"] for name, cost in row["costs"].items()}
        if not refusal and times["prefillkit"] > _MOST_TIME * times["stock"]:
            row["detail"] += "; it is slower than stock"
            row["status"] = "failed" if self.must_keep_up else "passed"
        return row
