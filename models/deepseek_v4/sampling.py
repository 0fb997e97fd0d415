"""Picks tokens, and judges drafted ones so that the target's distribution is kept."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..checks import as_count, as_flag, as_number


class Sampler:
    """Greedy decoding is the case in which every distribution has a single token."""

    def __init__(self, do_sample: bool, temperature: float, top_k: int, top_p: float) -> None:
        do_sample, top_k = as_flag("do_sample", do_sample), as_count("top_k", top_k, minimum=0)
        if not do_sample and (temperature, top_k, top_p) != (1, 0, 1):
            raise ValueError("temperature, top_k and top_p have no effect without do_sample=True")
        # Beyond these, the scores would leave the range of fp32.
        temperature = as_number("temperature", temperature, 1e-30, 1e30)
        top_p = as_number("top_p", top_p, 0, 1)
        self._do_sample = do_sample
        self._warpers: list[Any] = [TemperatureLogitsWarper(temperature)]
        if top_k:
            self._warpers.append(TopKLogitsWarper(top_k))
        if top_p != 1:
            self._warpers.append(TopPLogitsWarper(top_p))

    def distribution(self, logits: Tensor) -> Tensor:
        """Probabilities, in the shape of the [..., vocabulary] logits."""
        scores = logits.float().flatten(0, -2)
        if not self._do_sample:
            best = scores.argmax(-1, keepdim=True)
            return torch.zeros_like(scores).scatter_(-1, best, 1).view(logits.shape)
        for warper in self._warpers:
            scores = warper(None, scores)
        return scores.softmax(-1).view(logits.shape)

    def pick(self, weights: Tensor) -> Tensor:
        """[B, 1] tokens from [B, vocabulary] weights."""
        if self._do_sample:
            return torch.multinomial(weights, 1)
        return weights.argmax(-1, keepdim=True)

    def propose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 1] draft tokens, and the distribution from which they were drawn.

        A row of logits that makes no distribution gets any token and all zeros, so that `judge`
        rejects the token and draws from the target alone.
        """
        proposal = self.distribution(logits)
        is_void = ~(logits.amax(-1, keepdim=True) + proposal.sum(-1, keepdim=True)).isfinite()
        return self.pick(proposal.masked_fill(is_void, 1)), proposal.masked_fill(is_void, 0)

    def judge(self, drafts: Tensor, proposal: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """How many of each row's drafts stand, and the token that follows them: both [B, 1].

        A draft stands with probability `target / proposal`. The first to fall is replaced from
        where the target exceeds the proposal.

        Args:
            drafts: [B, k] tokens, drawn from the [B, k, vocabulary] `proposal`.
            target: [B, k + 1, vocabulary] the target's distribution at each draft and after all.
        """
        proposed = proposal.gather(-1, drafts[..., None])[..., 0]
        wanted = target.gather(-1, drafts[..., None])[..., 0]
        threshold = torch.rand_like(proposed) * proposed if self._do_sample else 0
        accepted = ((wanted > threshold) & (proposed > 0)).cumprod(1).sum(1, keepdim=True)

        place = accepted[..., None]
        target = target.take_along_dim(place, dim=1)[:, 0]
        proposal = F.pad(proposal, (0, 0, 0, 1)).take_along_dim(place, dim=1)[:, 0]
        excess = (target - proposal).clamp_min(0)
        # Rounding can reject a draft though the two are equal, which leaves no excess.
        return accepted, self.pick(torch.where(excess.sum(-1, keepdim=True) > 0, excess, target))
