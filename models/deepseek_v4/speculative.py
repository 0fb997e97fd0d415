"""Speculative generation with the MTP draft.

Between steps, both caches hold every token but the newest. A step drafts k tokens, has the target
score the newest and the drafts in one forward, and rolls each sequence back to what it accepted.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache

from ..checks import as_count, as_flag, check_token_ids, plain
from .draft import Draft, recorded_streams, target_in
from .rollback import roll_back
from .sampling import Sampler

_MAX_DRAFT_TOKENS = 63
_MAX_END_TOKENS = 2**20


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
    max_new_tokens: int,
    attention_mask: Tensor | None = None,
    do_sample: bool = False,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    eos_token_id: int | Sequence[int] | Tensor | None = None,
    pad_token_id: int | Tensor | None = None,
    prefill_chunk_size: int | None = None,
    consensus: bool = True,
    return_dict_in_generate: bool = False,
) -> Any:
    """Generate what `model.generate` would, with fewer forwards of the model.

    Args:
        input_ids: [B, S] prompts, left-padded as `attention_mask` says.
        num_draft_tokens: how many tokens to draft for each forward of the model.
        eos_token_id, pad_token_id: by default those of `model.generation_config`, from which
            nothing else is read. `eos_token_id=[]` never stops early.
        consensus: whether all ranks of a replica take its first rank's tokens. If not, they
            compare their tokens instead, and raise `RankMismatchError` when these differ.
        return_dict_in_generate: return an object with `sequences`, the `drafted` and `accepted`
            counts of each sequence, `cache` and `draft_cache`.

    Returns:
        The prompts followed by the new tokens, with padding after any that ended early.
    """
    model = target_in(model)
    if not isinstance(draft, Draft) or draft.target is not model:
        raise ValueError("draft is not an MtpDraft that was made for this model")
    # No answer is that long, and lengths are compared in 64 bits.
    limit = min(as_count("max_new_tokens", max_new_tokens), 2**62)
    num_draft_tokens = as_count("num_draft_tokens", num_draft_tokens, maximum=_MAX_DRAFT_TOKENS)
    if prefill_chunk_size is not None:
        prefill_chunk_size = as_count("prefill_chunk_size", prefill_chunk_size)
    consensus = as_flag("consensus", consensus)
    return_dict_in_generate = as_flag("return_dict_in_generate", return_dict_in_generate)
    sampler = Sampler(do_sample, temperature, top_k, top_p)
    ends = _special_tokens("eos_token_id", eos_token_id, model)
    if len(pads := _special_tokens("pad_token_id", pad_token_id, model)) > 1:
        raise ValueError(f"pad_token_id holds {len(pads)} tokens, expected one")
    check_token_ids(input_ids, model)
    input_ids = input_ids.to(model.device)
    valid = _left_padding_mask(input_ids, attention_mask)

    answers = _Answers(input_ids, limit, ends, pad=(*pads, *ends, 0)[0])
    with recorded_streams(model) as streams:
        run = _Speculation(model, draft, sampler, streams, consensus)
        run.prefill(input_ids, valid, prefill_chunk_size or input_ids.shape[1], answers)
        while not answers.done.all():
            run.step(num_draft_tokens, answers)

    sequences = torch.cat([input_ids, answers.tokens], dim=1)
    if return_dict_in_generate:
        return SpeculativeOutput(sequences, run.drafted, run.accepted, run.cache, run.draft_cache)
    return sequences


class _Answers:
    """The new tokens of each sequence."""

    def __init__(self, prompts: Tensor, limit: int, ends: list[int], pad: int) -> None:
        self._limit, self._pad = limit, pad
        self._ends = prompts.new_tensor(ends, dtype=torch.long)
        self.tokens = prompts.new_zeros((len(prompts), 0), dtype=torch.long)
        self.lengths = self.tokens.new_zeros(len(prompts))
        self.done = torch.zeros_like(self.lengths, dtype=torch.bool)

    def extend(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Append up to `counts[b]` of row b's tokens, and return how many were taken."""
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        places = self.lengths[:, None] + offsets
        is_end = torch.isin(tokens, self._ends)
        after_end = is_end.cumsum(1) > is_end.long()
        taken = (offsets < counts) & (places < self._limit) & ~after_end & ~self.done[:, None]
        self.lengths += taken.sum(1)
        growth = int(self.lengths.max()) - self.tokens.shape[1]
        room = self.tokens.new_full((len(tokens), growth), self._pad)
        self.tokens = torch.cat([self.tokens, room], dim=1)
        self.tokens[taken.nonzero()[:, 0], places[taken]] = tokens[taken]
        self.done |= (taken & is_end).any(1) | (self.lengths == self._limit)
        return taken.sum(1)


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

    def prefill(self, prompts: Tensor, valid: Tensor, chunk_size: int, answers: _Answers) -> None:
        length = prompts.shape[1]
        positions = (valid.cumsum(1) - 1).clamp_min(0)
        for start in range(0, length, chunk_size):
            end = min(start + chunk_size, length)
            mask = valid[:, :end]
            logits = self._score(prompts[:, start:end], mask, positions[:, start:end], kept=1)
            following = prompts[:, start + 1 : end + 1]
            if end == length:
                first = self._sampler.pick(self._sampler.distribution(logits[:, 0]))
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

    def step(self, count: int, answers: _Answers) -> None:
        drafts, proposal = self._propose(count)
        mask = self._mask(count + 1)
        positions = self._lengths[:, None] + torch.arange(count + 1, device=mask.device)
        logits = self._score(torch.cat([self._newest, drafts], dim=1), mask, positions, kept=0)

        accepted, last = self._sampler.judge(drafts, proposal, self._sampler.distribution(logits))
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
        tokens: list[Tensor] = []
        distributions = []
        for ahead in range(count):
            if ahead:
                mask = self._mask(ahead)
                logits, streams, _ = self._draft(tokens[-1], streams, mask, self.draft_cache)
            token, distribution = self._sampler.propose(logits[:, 0])
            distributions.append(distribution)
            tokens.append(self._agree("a draft token", token))
        self.draft_cache.crop(1 - count)
        return torch.cat(tokens, dim=1), torch.stack(distributions, dim=1)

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


def _special_tokens(name: str, value: object, model: Any) -> list[int]:
    """The argument, or else the model's setting: none, one, or several in any container."""
    value = plain(getattr(model.generation_config, name) if value is None else value)
    if not isinstance(value, Collection):
        value = () if value is None else (value,)
    if len(value) > _MAX_END_TOKENS:
        raise ValueError(f"{name} holds {len(value)} tokens, expected at most {_MAX_END_TOKENS}")
    return [as_count(name, token, -(2**63), 2**63 - 1) for token in value]


def _left_padding_mask(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    if attention_mask is None:
        return torch.ones_like(input_ids, dtype=torch.bool)
    if not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask is {type(attention_mask).__name__}, expected a tensor")
    if attention_mask.shape != input_ids.shape:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, "
            f"expected input_ids' {tuple(input_ids.shape)}"
        )
    valid = attention_mask.to(input_ids.device, torch.bool)
    if (valid[:, :-1] & ~valid[:, 1:]).any() or not valid[:, -1].all():
        raise ValueError("attention_mask has padding after a token, expected left padding only")
    return valid
