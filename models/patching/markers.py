"""The one reader of what a call says about its sequences: any marker, and all must agree."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.runtime.pytorch.checks import check_tensor
from .call import Call
from .graph_breaks import may_break_graph
from .layout import Layout
from .prepared_masks import check_apart, prepared_masks, read_prepared
from .tracing import is_compiling, is_opaque, may_hold, refuse_where
from .wrappers import has_activated_lora, prompt_learning_keywords

BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
#: The keywords that say nothing but where sequences lie.
MARKERS = (*BOUNDS, "seq_idx", "max_length_q", "max_length_k")
_INTEGERS = (torch.int32, torch.int64)
_VIRTUAL_TOKENS = (
    "packed sequences came with prompt tuning, whose virtual tokens would reach only the first; "
    "expected one sequence a row, with an attention_mask"
)
_WITH_CACHE = (
    "packed sequences came with a cache, which holds one sequence a row; "
    "expected use_cache=False and no cache"
)


def read_layout(call: Call) -> Layout:
    """In a compiled graph, a call that may be packed is taken to be, unless it needs a cache."""
    if not call.has_tokens:
        return Layout()
    if torch.compiler.is_compiling():
        is_worth_a_break = is_compiling() and call.cache is None and _may_be_marked(call)
        if not (is_worth_a_break and may_break_graph()):
            return _read(call)
    # After a graph break, the compiler would take up `_read` as a graph of its own.
    layout: Layout = _read_eagerly(call)
    return layout


def _may_be_marked(call: Call) -> bool:
    may_be_numbered = isinstance(call.mask, Tensor) and call.mask.dtype != torch.bool
    is_masked = may_be_numbered or len(prepared_masks(call)) > 0
    return call.tokens.shape[1] > 1 and (is_masked or call.positions is not None or _is_told(call))


def _is_told(call: Call) -> bool:
    return any(call.given.get(name) is not None for name in (*BOUNDS, "seq_idx"))


def _read(call: Call) -> Layout:
    tokens, masks = call.tokens, prepared_masks(call)
    length = tokens.shape[1]
    padding = _padding_mask(call)
    valid = None if padding is None else padding != 0
    numbers = None if padding is None or padding.dtype == torch.bool else padding[:, -length:]
    # `generate` prepares a mapping for each compiled step.
    if masks and (length > 1 or masks[0] is call.mask):
        valid, numbers = read_prepared(call, masks[0])
    if valid is not None and not call.is_device_step and not may_hold(~valid):
        valid = None
    has_virtual_tokens = length > 1 and _has_virtual_tokens(call)
    if not _may_be_marked(call):
        return Layout(valid)

    row = _Neighbours(tokens, valid)
    later = _later_starts(call, row, numbers)
    if not may_hold(later):
        return Layout(valid)
    if refusal := _VIRTUAL_TOKENS if has_virtual_tokens else _refusal(call, is_opaque(later)):
        refuse_where(later, refusal)
        return Layout(valid)

    starts = later | (row.real & ~row.follows)
    layout = Layout(valid, pad(starts[:, 1:], (1, 0), value=True))
    for mask in masks if _is_told(call) else ():
        check_apart(mask, layout.numbers(), row.real & ~_filler(call))
    return layout


def _refusal(call: Call, is_traced: bool) -> str | None:
    """Why this call must not be packed."""
    is_hidden = is_traced and not _is_told(call)
    if is_hidden and not is_compiling():
        return "an exported program takes packed sequences only with cu_seq_lens_q or seq_idx"
    if call.cache is not None or (is_hidden and call.needs_cache):
        return _WITH_CACHE
    if not call.option("is_causal", True):
        return "packed sequences came with is_causal=False, which ignores them"
    if has_activated_lora(call.decoder):
        return "packed sequences came with activated LoRA, which finds one invocation in a row"
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _read_eagerly(call: Call) -> Layout:
    return _read(call)


def _padding_mask(call: Call) -> Tensor | None:
    """[B, cached + new]. A mask of another shape is left to the stock code."""
    mask, (batch, length) = call.mask, call.tokens.shape[:2]
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != batch:
        return None
    if call.cache is None:
        return mask.to(call.tokens.device) if mask.shape[1] == length else None
    # A static cache counts on its device, and may have a mask for all of its room.
    columns = mask.shape[1] if is_opaque(mask) else call.past + length
    return mask[:, :columns].to(call.tokens.device) if mask.shape[1] >= columns else None


class _Neighbours:
    """Each new token and the one before it in its row, whatever padding lies between."""

    def __init__(self, tokens: Tensor, valid: Tensor | None) -> None:
        shape, device = tokens.shape[:2], tokens.device
        columns = torch.arange(shape[1], device=device)
        self.real = columns.new_ones(shape).bool() if valid is None else valid[:, -shape[1] :]
        latest = torch.where(self.real, columns, -1).cummax(1).values
        previous = pad(latest[:, :-1], (1, 0), value=-1)
        self.follows = self.real & (previous >= 0)
        self.distances = columns - previous
        self._previous = previous.clamp_min(0)

    def steps(self, values: Tensor) -> Tensor:
        values = values.to(self.real.device).expand_as(self.real)
        return values - values.gather(1, self._previous)

    def changes(self, numbers: Tensor) -> Tensor:
        return self.follows & (self.steps(numbers) != 0)


def _later_starts(call: Call, row: _Neighbours, mask_numbers: Tensor | None) -> Tensor:
    """[B, T] True where a sequence starts after another in its row."""
    filler = _filler(call)
    told = [(name, row.changes(numbers)) for name, numbers in _told_numbers(call)]
    later = told[0][1] if told else torch.zeros_like(row.real)
    for name, other in told[1:]:
        message = f"{name} and {told[0][0]} mark different sequences"
        refuse_where((other != later) & ~filler, message)

    if mask_numbers is not None:
        masked = row.changes(mask_numbers)
        if not told:
            later = masked
        elif not call.has_prepared_mask:
            # A mask of ones and zeros marks nothing.
            message = f"attention_mask and {told[0][0]} mark different sequences"
            refuse_where(masked.any() & (masked != later) & ~filler, message)

    # With a prepared mask, transformers reads nothing from the positions.
    if call.has_prepared_mask or (found := _restarts_and_jumps(call.positions, row)) is None:
        return later
    (restarts, jumps), is_packed = found, later.any()
    # Flash attention is told the bounds, so its positions may count on through the row.
    is_free = ~(restarts | jumps).any() & ("flash" in call.attention or call.positions.ndim > 2)
    faults = ((restarts | jumps) != later) & ~is_free & ~filler
    refuse_where(
        (faults & is_packed) | (restarts & ~later & ~filler & (len(told) > 0)),
        "position_ids do not restart where the packed sequences start",
    )
    return later if told else later | _starts_by_position(call, row, restarts, jumps)


def _starts_by_position(call: Call, row: _Neighbours, restarts: Tensor, jumps: Tensor) -> Tensor:
    """Where transformers' attention would start a sequence, were it not given a cache unasked."""
    if "flash" in call.attention:
        return restarts & row.real.all()
    if call.mask is not None:
        return torch.zeros_like(restarts)
    is_checkpointed = call.decoder.training and call.decoder.gradient_checkpointing
    is_uncached = not call.returns_cache or (is_checkpointed and call.cache is None)
    # Qwen4's attention goes on over a jump.
    heeds_jumps = is_uncached and not hasattr(call.config, "indexer_n_heads")
    return restarts | jumps if heeds_jumps else restarts


def _restarts_and_jumps(positions: object, row: _Neighbours) -> tuple[Tensor, Tensor] | None:
    """Where the positions go back, and where else they do not rise by one."""
    if not isinstance(positions, Tensor) or positions.ndim not in (2, 3):
        return None
    if positions.shape[-1] != row.real.shape[1] or positions.shape[-2] not in (1, len(row.real)):
        return None
    positions = positions.to(row.real.device)
    if positions.ndim == 3 and len(positions) != 4:
        # These repeat and go back within an image. Only a sequence's first token has all zeros.
        is_first = (positions == 0).all(0) & (row.steps(positions.amax(0)) <= 0)
        return row.follows & is_first, torch.zeros_like(row.real)
    # Of four, the first counts plain tokens.
    text = positions[0] if positions.ndim == 3 else positions
    steps = row.steps(text)
    restarts = row.follows & ((steps < 0) | ((steps == 0) & (text == 0)))
    # Positions may count the padding between two tokens, or not.
    return restarts, row.follows & (steps != 1) & (steps != row.distances) & ~restarts


def _told_numbers(call: Call) -> Iterator[tuple[str, Tensor]]:
    """[B, T] the number of each token's sequence, by each keyword that gives it outright."""
    (batch, length), device = call.tokens.shape[:2], call.tokens.device
    for name, bounds in _told_bounds(call):
        tokens = torch.arange(batch * length, dtype=bounds.dtype, device=device)
        numbers = torch.searchsorted(bounds[1:], tokens, right=True).view(batch, length)
        message = f"{name} has a sequence that runs past a row's end"
        refuse_where(numbers[1:, 0] == numbers[:-1, -1], message)
        yield name, numbers
    if (given := call.given.get("seq_idx")) is not None:
        check_tensor("seq_idx", given, _INTEGERS, device, (batch, length))
        yield "seq_idx", given


def _told_bounds(call: Call) -> Iterator[tuple[str, Tensor]]:
    count, device = call.tokens.shape[:2].numel(), call.tokens.device
    # With a cache, the keys' bounds count its tokens too.
    has_past = call.cache is not None and call.given.get(BOUNDS[0]) is not None
    for name in BOUNDS[:1] if has_past else BOUNDS:
        if call.given.get(name) is not None:
            bounds = torch.as_tensor(call.given[name], device=device)
            check_tensor(name, bounds, _INTEGERS, device, ("N + 1",))
            message = f"{name} does not rise from 0 to at most the number of tokens"
            if len(bounds) < 2:
                raise ValueError(message)
            refuse_where((bounds[0] != 0) | (bounds[-1] > count) | (bounds.diff() < 0), message)
            yield name, bounds


def _filler(call: Call) -> Tensor:
    """[B, T] True after the last bound. Those tokens are one more sequence, and go unchecked."""
    shape, device = call.tokens.shape[:2], call.tokens.device
    tokens = torch.arange(shape.numel(), device=device).view(shape)
    for _, bounds in _told_bounds(call):
        return tokens >= bounds[-1]
    return tokens < 0


def _has_virtual_tokens(call: Call) -> bool:
    if call.given.get("inputs_embeds") is None:
        return False
    is_tuned, is_marked = _prompt_tuning(torch.compiler.is_compiling())
    if is_marked:
        raise ValueError(_VIRTUAL_TOKENS)
    return bool(is_tuned)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prompt_tuning(is_traced: bool) -> tuple[bool, bool]:
    """Whether PEFT has put tokens in front, and whether it has dropped or spoilt a marker."""
    if (given := prompt_learning_keywords()) is None:
        return False, False
    if any(given.get(name) is not None for name in (*BOUNDS, "seq_idx")):
        return True, True
    positions = given.get("position_ids")
    if given.get("attention_mask") is not None or not isinstance(positions, Tensor):
        return True, False
    # A graph would never see the positions of later calls.
    return True, is_traced or bool((positions.diff() <= 0).any())
