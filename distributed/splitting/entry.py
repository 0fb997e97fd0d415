"""Where a forward enters a parallelized model, and the ranks first compare their arguments."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.utils.generic import ModelOutput

from ...models.caches import CACHE_KEYWORD
from ...models.patching.arguments import KEPT_ROWS
from ...models.patching.call import Call, by_name, cache_in, positional_names, tokens_in
from ...models.patching.markers import read_layout
from ...models.patching.outer import GRIDS
from ...models.patching.stand_in import Forward, fallbacks_of, stand_in_of
from ..backward_pass import RefusedBackward
from ..replica import Fields
from .comparison import describe, describe_call, describe_config, records_past, require_like_caches
from .family import Parallelism
from .obstacles import adapter_state
from .training.loss import loss_obstacles, run_with_split_loss
from .weights import require_same_weights

# A step this short, on a cache that can roll back, is speculative verification.
MAX_VERIFIED_TOKENS = 64


class Entry(Forward):
    """Stays outside whatever forward a module above the layers has, `patch`'s included."""

    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__(module, None)
        self.model = model
        self.names = positional_names(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (given := by_name(self.names, args, kwargs)) is None:
            return self._with_other_ranks(kwargs, partial(self.stock, *args, **kwargs))
        is_alone = torch.compiler.is_compiling() or not self.model._parallelism.decodes_together
        if is_alone and is_decode(tokens_in(given), cache_in(given)):
            return self.step(given)
        run = self.step if is_decode(tokens_in(given), cache_in(given)) else self.prefill
        return self._with_other_ranks(given, partial(run, given))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_other_ranks(self, given: dict[str, Any], run: Callable[[], Any]) -> Any:
        with joint_forward(self.model, given, self.layer):
            outputs = run()
        is_frozen = self.layer is self.model and not self.model._parallelism.trains
        return _without_backward(outputs, self.model.training) if is_frozen else outputs

    def step(self, given: dict[str, Any]) -> Any:
        return self.stock(**given)

    def prefill(self, given: dict[str, Any]) -> Any:
        model, kept = self.model, given.get("logits_to_keep")
        _refuse_packed_images(model, given)
        if self.layer is not model or model.get_output_embeddings() is None:
            return self.stock(**given)
        if isinstance(kept, int) and kept > 0:
            given = {**given, KEPT_ROWS: kept}
        elif isinstance(kept, Tensor) and not kept.numel():
            given = {**given, KEPT_ROWS: 1}
        has_loss = model._parallelism.trains and given.get("labels") is not None
        if has_loss and can_split(model, loss_obstacles(model, given), "a loss"):
            return run_with_split_loss(model, given, self.stock)
        return self.stock(**given)


def can_split(model: Any, obstacles: Iterator[str], work: str = "a prefill") -> bool:
    """If there is an obstacle, say that every rank will do all of the work."""
    parallelism: Parallelism = model._parallelism
    obstacle = next(obstacles, None)
    parallelism.replica.require_same(work, {"what keeps it from being split": obstacle})
    if obstacle:
        fallbacks = fallbacks_of(parallelism.family.decoder(model))
        fallbacks.tell(f"{work} with {obstacle} is not split over CP ranks")
    return obstacle is None


def _refuse_packed_images(model: Any, given: dict[str, Any]) -> None:
    """It is `patch` that gives each image the positions that it has in its own sequence."""
    decoder = model._parallelism.family.decoder(model)
    is_at_risk = any(given.get(name) is not None for name in GRIDS) and not stand_in_of(decoder)
    if is_at_risk and read_layout(Call(decoder, given)).starts is not None:
        raise ValueError("packed sequences with images need prefillkit.patch(model) too")


def _without_backward(outputs: Any, is_training: bool) -> Any:
    """torch would say only that the result of a frozen model does not require grad."""
    if isinstance(outputs, ModelOutput) and torch.is_grad_enabled():
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        for name in ("loss", "logits", "last_hidden_state") if is_training else ("loss",):
            if name in outputs and not outputs[name].requires_grad:
                outputs[name] = RefusedBackward.apply(outputs[name], anchor)
    return outputs


@contextmanager
def joint_forward(
    model: Any, given: dict[str, Any], entered: nn.Module | None, *, is_draft: bool = False
) -> Iterator[None]:
    """The call of the replica that a forward with these arguments is.

    Args:
        entered: the module that is called: the model, a part of it or its draft. None if compiled.
    """
    parallelism: Parallelism = model._parallelism
    replica, tokens, cache = parallelism.replica, tokens_in(given), cache_in(given)
    is_outermost, is_step = not replica.is_in_call(), is_decode(tokens, cache)
    if is_step and (not parallelism.decodes_together or replica.is_in_routine()):
        yield
        return

    def describe_forward() -> Fields:
        named = {**given, "past_key_values": None, CACHE_KEYWORD: cache}
        fields = {**describe_call(named, tokens, cache, "the number of new tokens", is_outermost)}
        if is_step:
            return {**fields, "autocast": _autocast(model), "the adapters": adapter_state(model)}
        if entered is model and not is_outermost:
            # Within `generate`, PEFT puts a learnt prompt there.
            fields["inputs_embeds"] = describe(given.get("inputs_embeds"))
        return {**fields, **describe_model(model)}

    name = ("a decode step" if is_step else "a prefill") + (" of the draft" if is_draft else "")
    with replica.call(name, describe_forward):
        if replica.size > 1:
            for each in (model, entered) if is_draft and entered is not None else (model,):
                if replica.is_first_in_call(each):
                    require_same_weights(each, replica, in_decode=is_step and is_outermost)
            if not is_step and replica.is_first_in_call("caches") and isinstance(cache, Cache):
                require_like_caches(cache, replica)
        with replica.routine(_kind_of_step(model, given, entered)) if is_step else nullcontext():
            yield


def _kind_of_step(model: Any, given: dict[str, Any], entered: nn.Module | None) -> Hashable:
    """All that the shapes and dtypes of a decode step's exchanges depend on."""
    if entered is None:
        return None
    kept = given.get("logits_to_keep")
    rows = tuple(kept.shape) if isinstance(kept, Tensor) else describe(kept)
    return type(entered).__name__, tokens_in(given).shape, rows, model.dtype, _autocast(model)


def _autocast(model: Any) -> str:
    device = model._parallelism.replica.device.type
    return str(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None)


def describe_model(model: Any) -> Fields:
    parallelism: Parallelism = model._parallelism
    return {
        "the model": f"{type(model).__name__} in {model.dtype}",
        "split and exchange": f"{parallelism.split} and {parallelism.exchange}",
        "autocast": _autocast(model),
        "train and grad mode": str(parallelism.trains and (True, torch.is_grad_enabled())),
        "the active adapters": adapter_state(model),
        **describe_config(model.config),
    }


def is_decode(tokens: object, cache: object) -> bool:
    """Whether a step continues a cache without CP. This reads no tensor, so that it compiles."""
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return False
    if not isinstance(cache, Cache) or not cache.is_initialized:
        return False
    return tokens.shape[1] == 1 or (tokens.shape[1] <= MAX_VERIFIED_TOKENS and records_past(cache))
