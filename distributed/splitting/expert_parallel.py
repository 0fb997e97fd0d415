"""Routed experts that are spread over the CP ranks as well as the TP ranks.

Experts are dealt out in turn, to the TP ranks first. So a TP rank's experts are the same with or
without this, and the sum over TP that follows the block needs no change.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...models.linear.experts import WholeExperts
from ...models.linear.packed import Format
from ..collectives import all_to_all, sum_in_decode
from ..replica import Replica
from .family import Forwards
from .shares import mark_share


class SpreadExperts(WholeExperts):
    def __init__(
        self, stacked: Any, replica: Replica, format_of: Callable[[str], Format | None]
    ) -> None:
        super().__init__(stacked, own_experts(stacked, replica, over_cp=True), format_of)
        self._replica = replica
        mark_share(self, is_unique=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """For tokens that every CP rank has."""
        total: Tensor = self.weighted_sum(hidden, choices, weights).contiguous()
        sum_in_decode(total, self._replica.cp, "the experts' ranks")
        return total.to(hidden.dtype)

    def split_forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """For this rank's own tokens. Each goes once to every rank that has one of its experts."""
        cp, tp = self._replica.cp, self._replica.tp
        holders = (choices // tp.size() % cp.size()).where(choices % tp.size() == tp.rank(), -1)
        ranks = torch.arange(cp.size(), device=choices.device)
        goes_to = (holders == ranks[:, None, None]).any(dim=2)  # [cp, tokens]
        tokens, counts, one_each = goes_to.nonzero()[:, 1], goes_to.sum(dim=1), [1] * cp.size()
        sent, received = counts.tolist(), all_to_all(counts, one_each, one_each, cp).tolist()

        # fp32 holds an expert's number exactly, which saves an exchange.
        routes = torch.stack([choices.float(), weights.float()], dim=1)
        routes = all_to_all(routes[tokens], sent, received, cp)
        rows = all_to_all(hidden[tokens], sent, received, cp)
        rows = super().forward(rows, routes[:, 0].long(), routes[:, 1])
        rows = all_to_all(rows, received, sent, cp)

        total = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        for own, results in zip(torch.split(tokens, sent), torch.split(rows, sent), strict=True):
            total.index_add_(0, own, results.to(total.dtype))
        return total.to(hidden.dtype)


def own_experts(stacked: Any, replica: Replica, over_cp: bool) -> range:
    cp, tp = replica.cp, replica.tp
    if over_cp:
        return range(cp.rank() * tp.size() + tp.rank(), stacked.num_experts, replica.size)
    return range(tp.rank(), stacked.num_experts, tp.size())


def whole_experts(
    stacked: Any, replica: Replica, over_cp: bool, format_of: Callable[[str], Format | None]
) -> WholeExperts:
    """This rank's experts, still empty."""
    if over_cp:
        return SpreadExperts(stacked, replica, format_of)
    return WholeExperts(stacked, own_experts(stacked, replica, over_cp), format_of)


def split_experts(layers: Iterable[Any]) -> Forwards:
    """The forwards that these layers' experts need in a split prefill."""
    modules = (getattr(layer.mlp, "experts", None) for layer in layers)
    return {module: module.split_forward for module in modules if isinstance(module, SpreadExperts)}
