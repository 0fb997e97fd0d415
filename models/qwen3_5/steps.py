"""A gated delta layer's convolution and delta rule, where they write to no cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import ops
from .. import libraries
from ..backends import is_trained, runs_cpu_kernels
from .mixer import Tokens, convolution_options, gate_options
from .padding import Parts


@dataclass(frozen=True)
class Steps:
    """They are chosen together, since they must agree on which of them normalises q and k."""

    layer: Any
    on_libraries: bool

    @classmethod
    def of(cls, layer: Any, hidden: Tensor, *states: Tensor | None) -> "Steps":
        """A call that resumes from a cache's states is in no checkpoint."""
        if runs_cpu_kernels(hidden):
            return cls(layer, False)
        held = [each for each in states if each is not None]
        return cls(layer, is_trained(layer, hidden, *held, may_be_recomputed=not held))

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, history: Any, bounds: Tensor | None
    ) -> Parts:
        """x is [B, T, D], or with bounds [T, D]. `history` is [N, D, W - 1], or None."""
        options: dict[str, Any] = convolution_options(self.layer) | {"bias": bias}
        if not self.on_libraries:
            return ops.causal_conv1d_qkv(
                x, weight, cu_seqlens=bounds, initial_states=history, **options
            )
        rows = libraries.convolve(
            x if bounds is None else x[None], weight.squeeze(1), bias, history, bounds
        )
        parts = rows.view(x.shape).split([options[f"{name}_dim"] for name in "qkv"], -1)  # type: ignore[no-untyped-call]
        q, k, v = (torch.unflatten(part, -1, (-1, options["head_dim"])) for part in parts)
        return q, k, v

    def options(self) -> dict[str, Any]:
        """The delta rule's keywords."""
        return gate_options(self.layer) | {"use_qk_l2norm_in_kernel": self.on_libraries}

    def delta_rule(self, tokens: Tokens, **sequences: Any) -> tuple[Tensor, Any]:
        rule: Any = (libraries if self.on_libraries else ops).chunk_gated_delta_rule
        heads, state = rule(*tokens, **sequences, **self.options())
        return heads, state
