"""Picks tokens, and judges drafted ones so that the target's distribution is kept."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from .answers import Answers

#: These read no earlier token, so a batch can go through them whatever its rows' lengths.
_HISTORY_FREE = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.TopHLogitsWarper,
    transformers.TypicalLogitsWarper,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
)


class Sampler:
    """Greedy decoding is the case in which every distribution has a single token."""

    def __init__(self, model: Any, config: Any, answers: Answers, valid: Tensor) -> None:
        def processors(row: int) -> Any:
            # A parallelized model's own method would also exchange the ranks' random state.
            return type(model)._get_logits_processor(
                model,
                config,
                input_ids_seq_length=valid.shape[1],
                encoder_input_ids=answers.prompts[row, None].long(),
                device=valid.device,
                model_kwargs={"attention_mask": valid[row, None]},
            )

        self._do_sample, self._answers = config.do_sample, answers
        self._processors = [processors(0)]
        self._is_by_row = not all(type(each) in _HISTORY_FREE for each in self._processors[0])
        if self._is_by_row:
            self._processors += map(processors, range(1, len(valid)))

    def distribution(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """[B, vocabulary] probabilities of the token after the answers and these [B, k] drafts."""
        scores = logits.to(torch.float32, copy=self._is_by_row)
        if self._is_by_row:
            for row, history in self._answers.histories(drafts):
                scores[row] = self._processors[row](history, scores[row, None])[0]
        else:
            scores = self._processors[0](drafts, scores)
        if self._do_sample:
            return scores.softmax(-1)
        return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1)

    def pick(self, weights: Tensor) -> Tensor:
        """[B, 1] tokens from [B, vocabulary] weights."""
        if self._do_sample:
            return torch.multinomial(weights, 1)
        return weights.argmax(-1, keepdim=True)

    def propose(self, logits: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
        """[B, 1] draft tokens, and the distribution from which they were drawn.

        A row of logits that makes no distribution gets any token and all zeros, so that `judge`
        rejects the token and draws from the target alone.
        """
        is_void = ~logits.amax(-1, keepdim=True).isfinite()
        proposal = self.distribution(logits.masked_fill(is_void, 0), drafts)
        is_void |= ~proposal.sum(-1, keepdim=True).isfinite()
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
