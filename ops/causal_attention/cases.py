"""Accuracy cases for causal_attention and its gradients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.gating import case
from ..runtime.gating.attention_error import attention_error
from ..runtime.gating.backward_trial import gradient_case, gradient_trial
from ..runtime.gating.case import BF16, DTYPE_NAMES, FP16, FP32, Case, Trial, placed
from . import causal_attention, reference
from .native import ROWS


@dataclass(frozen=True)
class Attention:
    #: Each sequence's queries, and the keys that it has before them.
    queries: tuple[int, ...] = (150,)
    past: tuple[int, ...] = (0,)
    #: As one row with bounds, or else as a batch.
    is_packed: bool = False
    heads: tuple[int, int] = (4, 2)
    size: int = 64
    dtype: torch.dtype = BF16
    magnitude: float = 1.0
    scale: float | None = None
    hides: bool = False
    window: int | None = None
    chosen: int | None = None
    prefix: int | None = None
    page_size: int | None = None
    int8: bool = False
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = sum(self.queries) * self.heads[0] * self.size
        return Case(f"attention/{name}", "causal_attention", cost, self.build, large)

    def with_gradients(self, name: str, *, large: bool = False) -> Iterator[Case]:
        yield (forward := self.named(name, large=large))
        if self.page_size is None and not self.int8:
            yield gradient_case(forward, self.build_gradients)

    def draw(self) -> dict[str, Any]:
        """A call in which every row that must not be read is NaN."""
        keys = [sum(pair) for pair in zip(self.queries, self.past, strict=True)]
        batch, spare = (1, 2) if self.is_packed else (len(keys), 0)
        q = torch.randn(batch, sum(self.queries) // batch + spare, self.heads[0], self.size)
        k, v = torch.randn(2, batch, sum(keys) // batch + spare, self.heads[1], self.size)
        call: dict[str, Any] = {"scale": self.scale, "window": self.window, "int8": self.int8}
        if self.is_packed:
            q[:, -spare:] = k[:, -spare:] = v[:, -spare:] = torch.nan
            call |= {"cu_seqlens_q": case.bounds(self.queries), "cu_seqlens_k": case.bounds(keys)}
        if self.hides:
            call["key_valid"] = valid = torch.rand(k.shape[:2]) < 0.8
            valid[0, : valid.shape[1] // 2] = False
            k[~valid] = v[~valid] = torch.nan
        if self.chosen is not None:
            call["indices"] = indices = torch.randint(k.shape[1], (*q.shape[:2], self.chosen))
            indices[torch.rand(indices.shape) < 0.1] = indices[:, 1:2] = -1
        if self.prefix is not None:
            call["prefix_k"], call["prefix_v"] = torch.randn(2, self.prefix, *k.shape[2:])
        if self.page_size is not None:
            k, v, call["page_table"] = _paged(k[0], v[0], keys, self.page_size)
        call |= {"q": self.magnitude * q, "k": k, "v": v}
        return call | {name: call[name].to(self.dtype) for name in ROWS if name in call}

    def layouts(self) -> dict[str, Any]:
        if self.layout == "heads-first":
            return dict.fromkeys("qkv", _heads_first)
        return dict.fromkeys("qkv", partial(placed, layout=self.layout, axis=1))

    def build(self) -> Trial:
        call = self.draw()
        wide: dict[str, Any] = {name: call[name].double() for name in ROWS if name in call}
        exact = reference.causal_attention(**call | wide)
        # No logit is many deviations from zero.
        largest = 5 * self.magnitude * abs(self.scale or self.size**-0.5) * self.size**0.5

        def trial(device: torch.device) -> float:
            laid_out = {name: place(call[name], device) for name, place in self.layouts().items()}
            out = causal_attention(**case.on_device(call, device) | laid_out).cpu()
            case.require_like("out", out, exact.shape, self.dtype)
            return attention_error(out.flatten(0, 1), exact.flatten(0, 1), largest, int8=self.int8)

        return trial

    def build_gradients(self) -> Trial:
        call = self.draw()
        functions = causal_attention, reference.causal_attention
        return gradient_trial(*functions, call, [torch.randn_like(call["q"])], self.layouts())


def _heads_first(tensor: Tensor, device: torch.device) -> Tensor:
    """As transformers holds them."""
    return tensor.transpose(1, 2).contiguous().to(device).transpose(1, 2)


def _paged(k: Tensor, v: Tensor, keys: list[int], size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Pools in which the sequences' pages are shuffled, and the table, with -1 if unused."""
    width = -(-max(keys) // size) + 1
    table = torch.randperm(len(keys) * width, dtype=torch.int32).view(len(keys), width)
    pools = torch.full((2, table.numel(), size, *k.shape[1:]), torch.nan)
    both = torch.stack([k, v])[:, : sum(keys)]
    for pages, own in zip(table, both.split_with_sizes(keys, 1), strict=True):
        places = torch.arange(own.shape[1])
        pools[:, pages[places // size], places % size] = own
        pages[-(-len(places) // size) :] = -1
    return pools[0], pools[1], table


_RAGGED = Attention((70, 0, 1, 3, 0, 131), (0, 5, 2100, 9, 0, 200), is_packed=True)
_KINDS = {
    "prefill": Attention((230, 230), (0, 0)),
    "resumed": Attention((37,), (401,), layout="heads-first"),
    "decode": Attention((1, 1), (3200, 3200), layout="heads-first"),
    "padded": Attention((130, 130), (290, 290), hides=True),
    "packed": _RAGGED,
    "window": replace(_RAGGED, window=50),
    "prefix": replace(_RAGGED, prefix=211),
    "pages": replace(_RAGGED, page_size=16),
    "chosen": Attention((20, 20), (300, 300), chosen=210),
}


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        for kind, attention in _KINDS.items():
            yield from replace(attention, dtype=dtype).with_gradients(f"{name}-{kind}")
        yield Attention(dtype=dtype, magnitude=100).named(f"{name}-huge-logits")
    for dtype in (BF16, FP32):
        for heads, size in (((1, 1), 16), ((3, 1), 48), ((7, 1), 80), ((6, 3), 240), ((8, 2), 256)):
            shaped = Attention((67, 1), (3, 21), True, heads, size, dtype)
            yield from shaped.with_gradients(f"{DTYPE_NAMES[dtype]}-heads-{heads[0]}-size-{size}")
    for kind, attention in _KINDS.items():
        yield replace(attention, int8=True).named(f"int8-{kind}")
    for dtype, size in ((FP32, 16), (FP16, 80), (BF16, 256)):
        yield Attention((301,), size=size, dtype=dtype, int8=True).named(f"int8-size-{size}")
    others = {
        "padded-left": Attention(hides=True),
        "padded-decode": Attention((1, 1), (2500, 2500), hides=True),
        "padded-packed-window": replace(_RAGGED, hides=True, window=300),
        "prefix-window": Attention((40, 40), (0, 0), prefix=100, window=60),
        "prefix-pages": replace(_RAGGED, prefix=1100, page_size=7),
        "empty-prefix": Attention(prefix=0),
        "long-window-decode": Attention((2,), (5000,), window=2100),
        "chosen-padded": Attention((20,), (100,), chosen=30, hides=True),
        "chosen-many-heads": Attention((3,), (100,), heads=(300, 1), size=32, chosen=30),
        "none-chosen": Attention(chosen=0),
        "scale": Attention(scale=-0.2),
        **{
            f"rows-{name}": Attention(layout=name) for name in ("sliced", "unaligned", "transposed")
        },
    }
    for name, attention in others.items():
        yield from attention.with_gradients(name)
    yield Attention(layout="far").named("rows-far")
    yield Attention((0,)).named("no-queries")
    yield Attention(window=1).named("window-of-one")
    yield from Attention((1500,), heads=(8, 2), size=256).with_gradients("large/0.8B", large=True)
    yield Attention((64,), (131072,), heads=(4, 1), size=256, dtype=FP16).named(
        "large/128K", large=True
    )
