"""Tasks that train beside flash-linear-attention, which transformers uses where it is installed."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from prefillkit import ops
from prefillkit.models.versions import NEWEST_TESTED
from prefillkit.ops.gated_delta.workloads import DeltaRule

from ..gates.targets import Target
from .comparison import library_refusal, measured
from .model import Sizes, model_tasks
from .peers import AGREEMENT
from .tasks import LONG_SECONDS, Row, Task, skipped

#: Tokens, key heads and value heads: a layer of Qwen3.5-9B.
RULE = 8192, 16, 32


def _both_ways(rule: Callable[..., Any], tokens: list[Tensor], weight: Tensor) -> list[Tensor]:
    q, k, v, g, beta = leaves = [each.detach().requires_grad_() for each in tokens]
    return list(torch.autograd.grad(rule(q, k, v, g=g, beta=beta)[0], leaves, weight))


def _delta_rule(target: Target) -> Row:
    """The operator as a direct caller gets it: the kernel forwards, and plain torch backwards."""
    tokens = list(DeltaRule([RULE[0]], *RULE[1:], target.device).tokens)
    their_rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    weight = torch.randn_like(tokens[2])
    ours = partial(_both_ways, ops.chunk_gated_delta_rule, tokens, weight)
    theirs = partial(_both_ways, their_rule, tokens, weight)
    calls, refusal = {"prefillkit": ours}, None
    with target.running():
        gradients = ours()
        try:
            pairs = zip(gradients, theirs(), strict=True)
        except RuntimeError as error:
            if not (refusal := library_refusal(error)):
                raise
        else:
            calls["flash-linear-attention"] = theirs
            errors = [(a.float() - b).norm() / a.float().norm() for a, b in pairs]
            if not (worst := float(torch.stack(errors).max())) < AGREEMENT:
                return {"status": "failed", "detail": f"the two gradients differ by {worst:.1%}"}
        return measured(calls, refusal)


def training_tasks(target: Target, sizes: Sizes) -> Iterator[Task]:
    if not find_spec("fla"):
        reason = "flash-linear-attention is not installed; see --wheels"
        yield Task("training", "training", partial(skipped, reason))
        return
    # The training step first. Prefill and decode then show what inference gains over the library.
    # That release of transformers is known to keep CPU tensors, and so the truth, from it.
    yield from reversed(list(model_tasks(target, sizes, NEWEST_TESTED)))
    yield Task("delta-rule", "delta-rule", partial(_delta_rule, target), LONG_SECONDS)
