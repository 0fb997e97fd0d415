"""The decoder's forward: a prefill runs on this rank's rows, and anything else runs as before."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from ...ops.runtime.checks import in_forward_mode
from ..collectives import fingerprint
from .family import Parallelism, Prefill, replaced_forwards
from .segments import Segments

# A step this short, on a cache that can roll back, is speculative verification.
MAX_VERIFIED_TOKENS = 64

# Carries `logits_to_keep` down to the decoder, which then gathers only those rows.
_KEPT_ROWS = "prefillkit_kept_rows"


def split_prefills(model: Any, parallelism: Parallelism) -> None:
    decoder = parallelism.family.decoder(model)
    stock = decoder.forward
    prefill = _SplitDecoder(decoder, stock, parallelism).forward
    prefill = torch.compiler.disable(prefill)  # type: ignore[no-untyped-call]

    @wraps(stock)
    def forward(
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        kept_rows = kwargs.pop(_KEPT_ROWS, 0)
        cache = kwargs.pop("past_key_values", cache)
        kwargs.update(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
        )
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        if tokens is None or is_decode(tokens.shape[1], cache):
            return stock(**kwargs)
        return prefill(tokens, kept_rows, kwargs)

    decoder.forward = forward
    model.register_forward_pre_hook(_pass_kept_rows, with_kwargs=True)


def is_decode(length: int, cache: Cache | None) -> bool:
    """Whether a step continues a cache without CP. This reads no tensor, so that it compiles."""
    if cache is None or not cache.is_initialized:
        return False
    return length == 1 or (length <= MAX_VERIFIED_TOKENS and cache.is_recording_past(0))


def begin_prefill(
    parallelism: Parallelism,
    decoder: Any,
    tokens: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache,
) -> Prefill:
    """Check a prefill's inputs, which every rank is known to share, and cut it into pieces."""
    (batch, length), past = tokens.shape[:2], int(cache.get_seq_length())
    if length == 0:
        raise ValueError("the input has no tokens, expected at least one")
    if attention_mask is None:
        valid = torch.ones(batch, past + length, dtype=torch.bool, device=tokens.device)
    elif attention_mask.shape[0] != batch or attention_mask.shape[1] < past + length:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, expected "
            f"{(batch, past + length)} for {past} cached and {length} new tokens"
        )
    else:
        valid = attention_mask[:, : past + length].to(tokens.device, torch.bool)
    if position_ids is None:
        position_ids = parallelism.family.default_positions(decoder, valid, past)
    segments = Segments(length, parallelism.replica.cp, parallelism.split)
    return Prefill(segments, parallelism.exchange, cache, past, valid, position_ids)


def describe_inputs(
    parallelism: Parallelism, tokens: Tensor, attention_mask: Any, cache: Cache | None
) -> dict[str, int]:
    """What ranks must share if their exchanges are to match up and mean anything."""
    mask = attention_mask if _is_padding_mask(attention_mask) else "custom"
    return {
        "the batch size": tokens.shape[0],
        "the number of new tokens": tokens.shape[1],
        "the number of cached tokens": 0 if cache is None else int(cache.get_seq_length()),
        "the token ids (checksum)": 0 if tokens.is_floating_point() else fingerprint(tokens),
        "attention_mask (checksum)": fingerprint(mask),
        "split and exchange (checksum)": fingerprint(parallelism.split + parallelism.exchange),
        "whether the cache records its past": int(bool(cache and cache.is_recording_past(0))),
    }


class _SplitDecoder:
    def __init__(self, decoder: Any, stock: Callable[..., Any], parallelism: Parallelism) -> None:
        self._decoder = decoder
        self._stock = stock
        self._parallelism = parallelism

    def forward(self, tokens: Tensor, kept_rows: int, kwargs: dict[str, Any]) -> Any:
        self._check(tokens, kept_rows, kwargs)
        mask, cache = kwargs["attention_mask"], kwargs["cache"]
        if obstacle := self._obstacle(kwargs):
            warnings.warn(f"a prefill with {obstacle} is not split over CP ranks", stacklevel=1)
            return self._stock(**kwargs)

        config = self._decoder.config
        returns_cache = cache is not None or self._option(kwargs, "use_cache")
        returns_dict = self._option(kwargs, "return_dict")
        cache = DynamicCache(config=config) if cache is None else cache
        prefill = begin_prefill(
            self._parallelism, self._decoder, tokens, mask, kwargs["position_ids"], cache
        )
        segments = prefill.segments
        for name in ("input_ids", "inputs_embeds"):
            if kwargs[name] is not None:
                kwargs[name] = segments.shard(kwargs[name])
        kwargs.update(
            position_ids=segments.shard(prefill.position_ids, dim=-1),
            # The mixers make their own masks, and a mapping stops the decoder from making any.
            attention_mask=dict.fromkeys(config.layer_types),
            cache=cache if returns_cache else None,
            return_dict=True,
        )
        with replaced_forwards(self._parallelism.family.mixers(self._decoder, prefill)):
            outputs = self._stock(**kwargs)
        _gather_outputs(outputs, segments, kept_rows)
        return outputs if returns_dict else outputs.to_tuple()

    def _check(self, tokens: Tensor, kept_rows: int, kwargs: dict[str, Any]) -> None:
        names = ("output_attentions", "output_hidden_states", "output_router_logits")
        wanted = [self._option(kwargs, name) or None for name in names]
        fields = describe_inputs(
            self._parallelism, tokens, kwargs["attention_mask"], kwargs["cache"]
        )
        fields["logits_to_keep"] = kept_rows
        fields["position_ids (checksum)"] = fingerprint(kwargs["position_ids"])
        fields["the outputs asked for (checksum)"] = fingerprint(str(wanted))
        self._parallelism.replica.require_same("the start of a prefill", fields)

        tensors = (tokens, *self._decoder.parameters())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                "context parallelism has no backward pass, but an input or a weight requires "
                "grad: run under torch.no_grad()"
            )
        if in_forward_mode():
            raise RuntimeError("context parallelism has no forward-mode derivative")
        if _is_packed(kwargs):
            raise ValueError(
                "position_ids restart or cu_seq_lens_q is given, as for packed sequences; "
                "expected one sequence a row, padded and with an attention_mask"
            )

    def _obstacle(self, kwargs: dict[str, Any]) -> str | None:
        """What, if anything, makes every rank run the whole prefill."""
        if self._option(kwargs, "output_attentions"):
            return "output_attentions"
        if not _is_padding_mask(kwargs["attention_mask"]):
            return "a custom attention mask"
        if kwargs["cache"] and not self._parallelism.family.can_fill(kwargs["cache"]):
            return "a cache that records its past"
        return None

    def _option(self, kwargs: dict[str, Any], name: str) -> Any:
        value = kwargs.get(name)
        return getattr(self._decoder.config, name, None) if value is None else value


def _pass_kept_rows(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    kept = kwargs.get("logits_to_keep")
    return args, {**kwargs, _KEPT_ROWS: kept if isinstance(kept, int) and kept > 0 else 0}


def _is_padding_mask(mask: object) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)


def _is_packed(kwargs: dict[str, Any]) -> bool:
    if kwargs.get("cu_seq_lens_q") is not None:
        return True
    positions = kwargs["position_ids"]
    if positions is None or kwargs["attention_mask"] is not None:
        return False
    # Multimodal positions repeat within an image, but a fourth, first row counts plain tokens.
    if positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]
    return positions.ndim == 2 and bool((positions.diff(dim=1) <= 0).any())


def _gather_outputs(outputs: Any, segments: Segments, kept_rows: int) -> None:
    batch = outputs.last_hidden_state.shape[0]
    outputs.last_hidden_state = segments.gather_last(outputs.last_hidden_state, kept_rows)
    if outputs.get("hidden_states"):
        outputs.hidden_states = tuple(
            None if rows is None else segments.gather(rows) for rows in outputs.hidden_states
        )
    if outputs.get("router_logits"):
        outputs.router_logits = tuple(
            segments.gather(rows.unflatten(0, (batch, -1))).flatten(0, 1)
            for rows in outputs.router_logits
        )
