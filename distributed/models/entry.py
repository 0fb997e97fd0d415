"""Where a forward enters a parallelized model, and the ranks first compare their arguments."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ...models.caches import CACHE_KEYWORD
from ...models.patching.stand_in import Forward
from ..collectives import this_thread
from ..replica import Fields
from .comparison import describe_call, records_past
from .family import Parallelism
from .obstacles import adapter_state

# A step this short, on a cache that can roll back, is speculative verification.
MAX_VERIFIED_TOKENS = 64

# Carries `logits_to_keep` down to the decoder, which then gathers only those rows.
KEPT_ROWS = "prefillkit_kept_rows"


class Entry(Forward):
    """Stays outside whatever forward a module above the layers has, `patch`'s included."""

    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(module, None)
        self.model = model
        parameters = inspect.signature(type(module).forward).parameters.values()
        self.names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][1:]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.names, args, strict=False)), **kwargs}
        is_alone = torch.compiler.is_compiling() or not self.model._parallelism.decodes_together
        if is_alone and is_decode(tokens_in(given), cache_in(given)):
            return self.stock(*args, **kwargs)
        return self._with_other_ranks(given, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_other_ranks(
        self, given: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        with joint_forward(self.model, given):
            # The stock forward words the error for an argument too many.
            is_malformed = len(given) < len(args) + len(kwargs)
            if is_malformed or is_decode(tokens_in(given), cache_in(given)):
                return self.stock(*args, **kwargs)
            return self.prefill(given)

    def prefill(self, given: dict[str, Any]) -> Any:
        kept = given.get("logits_to_keep")
        if self.layer is self.model and isinstance(kept, int) and kept > 0:
            given = {**given, KEPT_ROWS: kept}
        return self.stock(**given)


def joint_forward(model: Any, given: dict[str, Any], of: str = "") -> AbstractContextManager[None]:
    """The call of the replica that a forward with these arguments is."""
    parallelism: Parallelism = model._parallelism
    replica, tokens, cache = parallelism.replica, tokens_in(given), cache_in(given)
    is_outermost = not replica.is_in_call()

    def describe_step() -> Fields:
        named = {**given, "past_key_values": None, CACHE_KEYWORD: cache}
        return describe_call(named, tokens, cache, "the number of new tokens", is_outermost)

    def describe_prefill() -> Fields:
        return {**describe_step(), **describe_model(model)}

    if not is_decode(tokens, cache):
        return replica.call(f"a prefill{of}", describe_prefill)
    if not parallelism.decodes_together or (not is_outermost and this_thread.check_in is None):
        return nullcontext()
    # A meeting before each of its sums would double a step's exchanges.
    return replica.call(f"a decode step{of}", describe_step, watched=False)


def describe_model(model: Any) -> Fields:
    parallelism: Parallelism = model._parallelism
    device = parallelism.replica.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return {
        "the model": f"{type(model).__name__} in {model.dtype}",
        "split and exchange": f"{parallelism.split} and {parallelism.exchange}",
        "autocast": str(autocast),
        "the active adapters": adapter_state(model),
    }


def is_decode(tokens: object, cache: object) -> bool:
    """Whether a step continues a cache without CP. This reads no tensor, so that it compiles."""
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return False
    if not isinstance(cache, Cache) or not cache.is_initialized:
        return False
    return tokens.shape[1] == 1 or (tokens.shape[1] <= MAX_VERIFIED_TOKENS and records_past(cache))


def tokens_in(given: dict[str, Any]) -> Any:
    embedded = given.get("inputs_embeds")
    return given.get("input_ids") if embedded is None else embedded


def cache_in(given: dict[str, Any]) -> Any:
    cache = given.get("past_key_values")
    return given.get(CACHE_KEYWORD) if cache is None else cache
