"""Keeps the ranks of a replica on the same tokens in transformers' `generate`.

Ranks can pick different tokens, even greedily, and would then cache different states.
"""

import inspect
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessor, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode
from transformers.masking_utils import create_masks_for_generate

from ...models.patching.call import cache_in, tokens_in
from ...models.patching.outer import refuse_right_padding
from ..replica import Fields, Replica
from .comparison import describe_call
from .entry import describe_model, is_decode, joint_forward

_Method = Callable[..., Any]

_stream: ContextVar["_AgreedStream | None"] = ContextVar("stream", default=None)


def share_generation(model: Any) -> None:
    overrides: dict[str, _Method] = {
        "generate": _generate,
        "get_compiled_call": _get_compiled_call,
        "_prepare_position_ids_for_generation": _prepare_positions,
        "_get_logits_processor": _get_logits_processor,
        "_get_stopping_criteria": _get_stopping_criteria,
    }
    # Unlike a closure, a partial is copied with its model.
    for name, override in overrides.items():
        stock = getattr(model, name)
        setattr(model, name, update_wrapper(partial(override, model, stock), stock, updated=()))
    stock = getattr(model, "create_masks_for_generate", create_masks_for_generate)
    model.create_masks_for_generate = partial(_create_masks, stock)
    # An eager prefill allocates the static cache itself, with this TP rank's number of heads.
    model._get_static_cache_init_shape = lambda: None


def _generate(model: Any, stock: _Method, /, *args: Any, **kwargs: Any) -> Any:
    with model._parallelism.replica.call("generate", partial(_describe, model, args, kwargs)):
        if kwargs.get("cache_implementation") == "paged":
            raise ValueError("cache_implementation='paged' is not supported: it packs sequences")
        relay, replica = None, model._parallelism.replica
        if kwargs.get("streamer") is not None and replica.cp.rank() + replica.tp.rank() > 0:
            relay = kwargs["streamer"] = _AgreedStream(kwargs["streamer"])
        outer = _stream.set(relay)
        try:
            return stock(*args, **kwargs)
        finally:
            _stream.reset(outer)


def _describe(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fields:
    """Every argument but the streamer, and every setting, whichever way it was given."""
    bound = inspect.signature(GenerationMixin.generate).bind(model, *args, **kwargs)
    given = dict(bound.arguments)
    config, inputs = model._prepare_generation_config(
        given.pop("generation_config", None), **given.pop("kwargs", {})
    )
    given |= inputs | {name: value for name, value in vars(config).items() if name[0] != "_"}
    for name in ("self", "streamer", "transformers_version"):
        given.pop(name, None)
    if given.get("inputs") is not None:
        given["input_ids"] = given.pop("inputs")
    limits = given.pop("max_length", None), given.pop("max_new_tokens", None)
    given["max_length and max_new_tokens"] = limits
    fields = describe_call(given, tokens_in(given), cache_in(given), "the prompt's length")
    return {**fields, **describe_model(model)}


def _get_compiled_call(model: Any, stock: _Method, /, *args: Any, **kwargs: Any) -> _Method:
    """`generate` would also send prefill chunks and verification through its compiled call."""
    compiled = stock(*args, **kwargs)

    def call(**inputs: Any) -> Any:
        ids = inputs.get("input_ids")
        if ids is None or ids.shape[1] != 1 or not is_decode(ids, cache_in(inputs)):
            return model(**inputs)
        with joint_forward(model, inputs, None):
            return compiled(**inputs)

    return call


def _create_masks(stock: _Method, /, **inputs: Any) -> Any:
    """For a static cache, `generate` would expand a prefill's mask to every query and key."""
    if is_decode(inputs["inputs_embeds"], cache_in(inputs)):
        return stock(**inputs)
    return inputs["attention_mask"]


def _prepare_positions(
    model: Any, stock: _Method, /, inputs: Tensor, keywords: dict[str, Any]
) -> Any:
    refuse_right_padding(keywords)
    return stock(inputs, keywords)


def _get_logits_processor(
    model: Any, stock: _Method, /, generation_config: Any, *args: Any, **kwargs: Any
) -> Any:
    replica, config = model._parallelism.replica, generation_config
    if config.do_sample and replica.size > 1:
        _share_random_state(replica, model.device)
    processors = stock(config, *args, **kwargs)
    # Beams and drafts reach the cache before the stopping criteria see their tokens.
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        processors.append(_AgreedScores(replica))
    elif stream := _stream.get():
        stream.replaces_tokens = True
    return processors


def _get_stopping_criteria(model: Any, stock: _Method, /, *args: Any, **kwargs: Any) -> Any:
    criteria = _AgreedTokens(stock(*args, **kwargs))
    criteria.replica = model._parallelism.replica
    return criteria


def _share_random_state(replica: Replica, device: torch.device) -> None:
    """Make every rank draw what the first draws, so that streamers and sampled beams agree."""
    device = replica.device if device.type == "meta" else device  # Offloaded weights are there.
    if device.type == "cpu":
        torch.set_rng_state(replica.agree(torch.get_rng_state()))
    else:
        # Without the device, these would use the calling thread's current one.
        source = torch.get_device_module(device)
        source.set_rng_state(replica.agree(source.get_rng_state(device)), device)


class _AgreedTokens(StoppingCriteriaList):
    """Overwrites the newest tokens, and whether they end their rows, with the first rank's.

    The stopping criteria are the only hook between picking a token and feeding it back.
    """

    replica: Replica

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done = super().__call__(input_ids, scores, **kwargs)
        agreed = self.replica.agree(torch.stack([input_ids[:, -1], done.long()]))
        input_ids[:, -1] = agreed[0]
        if stream := _stream.get():
            stream.agreed(agreed[0])
        return agreed[1].bool()


class _AgreedStream:
    """Gives a streamer the first rank's tokens in the place of those that this rank picked.

    Whether `generate` streams a token before or after it is agreed depends on the release.
    """

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self.replaces_tokens = False  # Not the prompt's, nor those picked from agreed scores.
        self._tokens: deque[Tensor] = deque()
        self._owed = 0

    def put(self, tokens: Tensor) -> None:
        if self.replaces_tokens:
            self._owed += 1
            self._pass_on()
        else:
            self._streamer.put(tokens)

    def agreed(self, tokens: Tensor) -> None:
        if self.replaces_tokens:
            self._tokens.append(tokens)
            self._pass_on()

    def end(self) -> None:
        self._streamer.end()

    def _pass_on(self) -> None:
        while self._owed and self._tokens:
            self._owed -= 1
            self._streamer.put(self._tokens.popleft().cpu())


class _AgreedScores(LogitsProcessor):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        return self._replica.agree(scores)
