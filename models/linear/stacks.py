"""Experts that are held one by one, seen as stacks, so that a device can choose among them.

The host would have to wait for the router in order to learn which modules to call. So on an
accelerator each kind of matrix moves into one tensor, of which the modules then hold views.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import silu

from ...ops import linear as kernels
from ...ops.linear.native import EXPERTS
from .packed import Format, PackedLinear, has_kernel, unpacked

#: Without a kernel, up to this many choices each get a copy of their expert.
_MOST_COPIES = 48
_BUFFERS = "codes", "scales"

#: The three matrices of each expert that is held, by its number.
Experts = dict[int, list[PackedLinear]]


@dataclass(frozen=True)
class Stacks:
    format: Format
    #: The gate, up and down matrices, each [experts, ...] in bytes.
    codes: list[Tensor]
    scales: list[Tensor]
    #: The experts' numbers. A table on the device could be freed while a captured graph needs it.
    numbers: range

    @classmethod
    def of(cls, experts: Experts) -> "Stacks":
        kinds = list(zip(*experts.values(), strict=True))
        with torch.inference_mode(False):
            codes, scales = ([_joined(each, name) for each in kinds] for name in _BUFFERS)
        return cls(kinds[0][0].format, codes, scales, span_of(experts))

    def weighted_sum(
        self, hidden: Tensor, choices: Tensor, shares: Tensor, limit: float
    ) -> Tensor | None:
        """In fp32. None if the device has no kernel, and there are too many tokens for copies."""
        is_served = has_kernel(EXPERTS, hidden, self.format)
        if not is_served and choices.numel() > _MOST_COPIES:
            return None
        if first := self.numbers.start:
            choices = choices - first
        if (step := self.numbers.step) > 1:
            choices = (choices // step).where(choices % step == 0, -1)
        if not is_served:
            return self._on_copies(hidden, choices, shares, limit)
        codes = (each.view(self.format.codes) for each in self.codes)
        scales = (each.view(self.format.scales) for each in self.scales)
        return kernels.routed_experts(hidden, choices, shares, *codes, *scales, limit=limit)  # type: ignore[arg-type,misc]

    def _on_copies(self, hidden: Tensor, choices: Tensor, shares: Tensor, limit: float) -> Tensor:
        places = choices.clamp(0, len(self.codes[0]) - 1)

        def project(kind: int, rows: Tensor) -> Tensor:
            codes, scales = (each[kind][places] for each in (self.codes, self.scales))
            return rows @ unpacked(codes, scales, self.format, rows.dtype).mT

        gate, up = (project(kind, hidden[:, None, None]) for kind in (0, 1))
        outputs = project(2, silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))[:, :, 0]
        return (outputs * shares[..., None].float()).where((places == choices)[..., None], 0).sum(1)


def span_of(experts: Experts) -> range:
    """Their numbers, if those are evenly spaced, as a rank's share is."""
    first, *others = experts
    return range(first, max(experts) + 1, max(others[0] - first, 1) if others else 1)


def rooms_for(experts: Experts, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each empty tensor of these, and memory for it that will not have to move."""
    for layers, name in product(zip(*experts.values(), strict=True), _BUFFERS):
        parts = [getattr(layer, name) for layer in layers]
        stack = parts[0].new_empty(len(parts), *parts[0].shape, device=device)
        yield from zip(parts, stack, strict=True)


def _joined(layers: tuple[PackedLinear, ...], name: str) -> Tensor:
    parts = [getattr(layer, name) for layer in layers]
    first, size = parts[0], parts[0].numel()
    if all(
        part.untyped_storage() is first.untyped_storage()
        and (part.shape, part.storage_offset(), part.is_contiguous())
        == (first.shape, n * size, True)
        for n, part in enumerate(parts)
    ):
        return first.as_strided((len(parts), *first.shape), (size, *first.stride()))  # type: ignore[no-any-return]
    stack = torch.stack(parts)
    for layer, part in zip(layers, stack, strict=True):
        setattr(layer, name, part)
    return stack
