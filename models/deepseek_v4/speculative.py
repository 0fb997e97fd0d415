"""Speculative generation with the MTP draft.

Between steps, both caches hold every token but the newest. A step drafts k tokens, has the target
score the newest and the drafts in one forward, and rolls each sequence back to what it accepted.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache

from ..plain_values import as_count, as_flag, check_token_ids
from ..rope import rescaling_lengths
from .answers import Answers
from .draft import Draft, recorded_streams, target_in
from .rollback import roll_back
from .sampling import Sampler
from .settings import settings_for

_MAX_DRAFT_TOKENS = 63


@dataclass(frozen=True)
class SpeculativeOutput:
    sequences: Tensor
    drafted: Tensor  # [B] how many tokens were drafted for each sequence
    accepted: Tensor  # [B] how many of them the target accepted
    cache: Cache  # each sequence but its last token, left-padded to the longest
    draft_cache: Cache


@torch.no_grad()
def generate_speculative(
    model: Any,
    draft: Draft,
    input_ids: Tensor,
    *,
    num_draft_tokens: int = 1,
    max_new_tokens: int | None = None,
    attention_mask: Tensor | None = None,
    do_sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_token_id: int | Sequence[int] | Tensor | None = None,
    pad_token_id: int | Tensor | None = None,
    prefill_chunk_size: int | None = None,
    consensus: bool = True,
    return_dict_in_generate: bool | None = None,
    **settings: Any,
) -> Any:
    """Generate what `model.generate` would, with fewer forwards of the model.

    A setting that is not given is that of `model.generation_config`, and one that speculation
    cannot follow is refused.

    Args:
        input_ids: [B, S] prompts, left-padded as `attention_mask` or else `pad_token_id` says.
        num_draft_tokens: how many tokens to draft for each forward of the model.
        eos_token_id: `[]` never stops early.
        consensus: whether all ranks of a replica take its first rank's tokens. If not, they
            compare their tokens instead, and raise `RankMismatchError` when these differ.
        return_dict_in_generate: return an object with `sequences`, the `drafted` and `accepted`
            counts of each sequence, `cache` and `draft_cache`.
        settings: any other field of a GenerationConfig. Here None turns the setting off.

    Returns:
        The prompts followed by the new tokens, with padding after any that ended early.
    """
    model = target_in(model)
    if not isinstance(draft, Draft) or draft.target is not model:
        raise ValueError("draft is not an MtpDraft that was made for this model")
    num_draft_tokens = as_count("num_draft_tokens", num_draft_tokens, maximum=_MAX_DRAFT_TOKENS)
    consensus = as_flag("consensus", consensus)
    check_token_ids(input_ids, model)
    input_ids = input_ids.to(model.device)
    named = {
        "max_new_tokens": max_new_tokens,
        "do_sample": do_sample,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "eos_token_id": eos_token_id,
        "pad_token_id": pad_token_id,
        "prefill_chunk_size": prefill_chunk_size,
        "return_dict_in_generate": return_dict_in_generate,
    }
    settings |= {name: value for name, value in named.items() if value is not None}
    config = settings_for(model, input_ids, settings)
    valid = _left_padding_mask(input_ids, attention_mask, model, config)
    _require_fixed_rope(model, int(valid.sum(1).max()) + config.max_new_tokens + num_draft_tokens)
    copies = config.num_return_sequences or 1
    input_ids, valid = (rows.repeat_interleave(copies, dim=0) for rows in (input_ids, valid))

    answers = Answers(input_ids, config)
    sampler = Sampler(model, config, answers, valid)
    with recorded_streams(model) as streams:
        run = _Speculation(model, draft, sampler, streams, consensus)
        run.prefill(input_ids, valid, config.prefill_chunk_size or input_ids.shape[1], answers)
        while not answers.done.all():
            run.step(num_draft_tokens, answers)

    sequences = torch.cat([input_ids, answers.tokens], dim=1)
    if config.return_dict_in_generate:
        return SpeculativeOutput(sequences, run.drafted, run.accepted, run.cache, run.draft_cache)
    return sequences


class _Speculation:
    def __init__(
        self, model: Any, draft: Draft, sampler: Sampler, streams: list[Tensor], consensus: bool
    ) -> None:
        self._model = model
        self._draft = draft
        self._sampler = sampler
        self._target_streams = streams
        self._consensus = consensus
        self.cache = DynamicCache(config=model.config)
        self.draft_cache = DynamicCache(config=draft.config)

    def prefill(self, prompts: Tensor, valid: Tensor, chunk_size: int, answers: Answers) -> None:
        length = prompts.shape[1]
        positions = (valid.cumsum(1) - 1).clamp_min(0)
        for start in range(0, length, chunk_size):
            end = min(start + chunk_size, length)
            mask = valid[:, :end]
            logits = self._score(prompts[:, start:end], mask, positions[:, start:end], kept=1)
            following = prompts[:, start + 1 : end + 1]
            if end == length:
                first = self._sampler.pick(self._sampler.distribution(logits[:, 0], prompts[:, :0]))
                self._newest = self._agree("the first token", first)
                following = torch.cat([following, self._newest], dim=1)
            # The streams are this rank's rows, and the draft's prefill is split the same way.
            output = self._draft(following, self._target_streams.pop(), mask, self.draft_cache, 1)

        self._draft_logits, self._draft_streams = output.logits, output.streams
        self._lengths = valid.sum(1)
        self.drafted, self.accepted = (torch.zeros_like(self._lengths) for _ in range(2))
        answers.extend(self._newest, torch.ones_like(self._newest))
        for cache in (self.cache, self.draft_cache):
            cache.activate_past_recording()  # type: ignore[no-untyped-call]

    def step(self, count: int, answers: Answers) -> None:
        drafts, proposal = self._propose(count)
        mask = self._mask(count + 1)
        positions = self._lengths[:, None] + torch.arange(count + 1, device=mask.device)
        logits = self._score(torch.cat([self._newest, drafts], dim=1), mask, positions, kept=0)

        target = [self._sampler.distribution(logits[:, n], drafts[:, :n]) for n in range(count + 1)]
        accepted, last = self._sampler.judge(drafts, proposal, torch.stack(target, dim=1))
        verdict = self._agree("the accepted tokens", torch.cat([accepted, last], dim=1))
        accepted, last = verdict[:, :1], verdict[:, 1:]
        tokens = F.pad(drafts, (0, 1)).scatter(1, accepted, last)
        self.drafted += count * ~answers.done
        self.accepted += accepted[:, 0] * ~answers.done
        taken = answers.extend(tokens, accepted + 1)

        # The draft guessed its own streams while drafting; now it gets the target's.
        output = self._draft(tokens, self._target_streams.pop(), mask, self.draft_cache)
        rows, newest = torch.arange(len(taken), device=mask.device), (taken - 1).clamp_min(0)
        self._newest = tokens[rows, newest, None]
        self._draft_logits = output.logits[rows, newest, None]
        self._draft_streams = output.streams[rows, newest, None]
        self._lengths += taken
        for cache in (self.cache, self.draft_cache):
            roll_back(cache, count + 1 - taken, int(self._lengths.max()))

    def _propose(self, count: int) -> tuple[Tensor, Tensor]:
        """[B, count] draft tokens, and the distribution from which each was drawn."""
        logits, streams = self._draft_logits, self._draft_streams
        drafts, distributions = self._newest[:, :0], []
        for ahead in range(count):
            if ahead:
                mask = self._mask(ahead)
                logits, streams, _ = self._draft(drafts[:, -1:], streams, mask, self.draft_cache)
            token, distribution = self._sampler.propose(logits[:, 0], drafts)
            distributions.append(distribution)
            drafts = torch.cat([drafts, self._agree("a draft token", token)], dim=1)
        self.draft_cache.crop(1 - count)
        return drafts, torch.stack(distributions, dim=1)

    def _score(self, ids: Tensor, mask: Tensor, positions: Tensor, kept: int) -> Tensor:
        logits: Tensor = self._model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            cache=self.cache,
            logits_to_keep=kept,
            return_dict=True,
        ).logits
        return logits

    def _mask(self, new_tokens: int) -> Tensor:
        """The padding mask for the tokens in the target's cache, followed by new ones."""
        cached = self.cache.get_seq_length()
        columns = torch.arange(cached + new_tokens, device=self._lengths.device)
        return columns >= cached - self._lengths[:, None]

    def _agree(self, step: str, tokens: Tensor) -> Tensor:
        return self._draft.agree(step, tokens, self._consensus)


def _require_fixed_rope(model: Any, length: int) -> None:
    """These kinds rescale by a forward's last position, which drafts would move."""
    for kind, fixed in rescaling_lengths(model.model.rotary_emb):
        if length > fixed:
            raise ValueError(
                f"the model's {kind} rope changes past {fixed} tokens, and the prompt, "
                f"max_new_tokens and the drafts come to {length}: use generate"
            )


def _left_padding_mask(input_ids: Tensor, attention_mask: Any, model: Any, config: Any) -> Tensor:
    name = "attention_mask"
    if attention_mask is None:
        name = "without an attention_mask, pad_token_id marks the padding, and input_ids"
        attention_mask = model._prepare_attention_mask_for_generation(input_ids, config, {})
    if not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask is {type(attention_mask).__name__}, expected a tensor")
    if attention_mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, "
            f"expected input_ids' {tuple(input_ids.shape)}"
        )
    valid = attention_mask.to(input_ids.device, torch.bool)
    if (valid[:, :-1] & ~valid[:, 1:]).any() or not valid[:, -1].all():
        raise ValueError(f"{name} has padding after a token, expected left padding only")
    return valid
