"""Qwen4's n-gram embedding and its convolution, on a row that holds a trunk and its branches."""

from typing import Any

import torch
from torch import nn

from ..patching.branches import Branches
from ..patching.classes import class_name
from ..patching.stand_in import StandIn


def is_ngrams(module: nn.Module) -> bool:
    return class_name(module).endswith("TextPLELayer")


def tokens_seen(layer: Any) -> int:
    """How many earlier tokens a token's result depends on."""
    return int(layer.short_conv_state_len + layer.ple_embedding.context_len)


class BranchingNgrams(StandIn):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(row := kwargs.get("conv_mask"), Branches):
            return self.stock(*args, **kwargs)
        (hidden, tokens, cache), kwargs = args, kwargs | {"conv_mask": None}
        parts = [self.stock(row.cut(hidden)[0], row.cut(tokens)[0], cache, **kwargs)]
        lead = min(tokens_seen(self.layer), row.trunk)
        for each in zip(row.each_led_in(hidden, lead), row.each_led_in(tokens, lead), strict=True):
            parts.append(self.stock(*each, None, **kwargs)[:, lead:])
        return torch.cat(parts, 1)
