"""A decoder on a batch's sequences one at a time, or a few at a time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .call import PER_TOKEN, Call
from .layout import Layout
from .markers import MARKERS


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_in_groups(
    call: Call, layout: Layout, run: Callable[[Call, Layout], Any], most_tokens: int = 0
) -> Any:
    """The outputs are laid out as the batch is, with zeros for padding. There is no cache.

    Args:
        most_tokens: sequences share a row up to this length.
    """
    (batch, length), device = call.tokens.shape[:2], call.tokens.device
    rows = range(0, batch * length + 1, length)
    bounds = rows if layout.starts is None else layout.bounds().tolist()
    groups: list[Tensor] = []
    for start, end in pairwise(bounds):
        places = torch.arange(start, end, device=device)
        places = places if layout.valid is None else places[layout.valid.flatten()[places]]
        if groups and start % length and len(groups[-1]) + len(places) <= most_tokens:
            groups[-1] = torch.cat([groups[-1], places])
        else:
            groups.append(places)
    groups = [each for each in groups if len(each)]

    plain = call.changed(*MARKERS, use_cache=False, return_dict=True)
    starts = layout.starts if most_tokens else None
    results = [
        run(
            plain.changed(**_own_arguments(call, places)),
            Layout(None, None if starts is None else starts.flatten()[None, places]),
        )
        for places in groups
    ]
    order = torch.cat(groups)

    def merged(parts: list[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(merged(list(each)) for each in zip(*parts, strict=True))
        if parts[0] is None:
            return None
        # Router logits come without the batch's dimension.
        is_flat = parts[0].ndim == 2
        tokens = torch.cat(parts) if is_flat else torch.cat(parts, 1)[0]
        whole = tokens.new_zeros(batch * length, *tokens.shape[1:])
        whole = whole.index_copy(0, order.to(tokens.device), tokens)
        return whole if is_flat else torch.unflatten(whole, 0, (batch, length))

    fields = {name: merged([each[name] for each in results]) for name in results[0]}
    outputs = type(results[0])(**fields)
    return outputs if call.option("return_dict") else outputs.to_tuple()


def _own_arguments(call: Call, places: Tensor) -> dict[str, Any]:
    batch, length = call.tokens.shape[:2]
    row, columns = int(places[0]) // length, places % length

    def own_row(tensor: Tensor, dim: int) -> Tensor:
        return tensor.narrow(dim, row if tensor.shape[dim] == batch else 0, 1)

    own = {
        name: own_row(value, dim).index_select(dim + 1, columns.to(value.device))
        for name, dim in PER_TOKEN.items()
        if (value := call.given.get(name)) is not None
    }
    if isinstance(mask := call.mask, Tensor) and mask.ndim == 4:
        return own | {"attention_mask": own_row(mask, 0)[:, :, columns][..., columns]}
    # With a mask, a jump in the positions starts no sequence.
    return own | {"attention_mask": torch.ones_like(columns, dtype=torch.bool)[None]}
