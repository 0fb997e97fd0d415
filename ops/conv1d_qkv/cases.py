"""Accuracy cases for causal_conv1d_qkv."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from ..runtime.gating import case
from ..runtime.gating.backward_trial import Arguments, gradient_case, gradient_trial
from ..runtime.gating.case import (
    BF16,
    DTYPE_NAMES,
    FP16,
    FP32,
    QWEN_HEADS,
    TP_SIZES,
    Case,
    Trial,
    placed,
)
from ..runtime.gating.forks import FORKED_LENGTHS, FORKED_SLOTS, FORKS
from . import causal_conv1d_qkv, reference

_RTOL = {BF16: 2**-7, FP16: 2**-10, FP32: 1e-5}
_MAGNITUDES = {"normal": 1.0, "small": 1e-4, "wide": 1e2, "zero": 0.0}
#: Large cases are computed and compared this many elements at a time, to bound their memory.
_SLAB = 2**21


@dataclass(frozen=True)
class Conv:
    lengths: tuple[int, ...] = (1, 2, 37, 70)
    key_heads: int = 1
    value_heads: int = 2
    head_dim: int = 128
    width: int = 4
    dtype: torch.dtype = BF16
    out_dtype: torch.dtype = BF16
    weight_dtype: torch.dtype | None = None
    magnitude: float = 1.0
    bias: bool = False
    batched: bool = False
    unused_rows: int = 0
    layout: str = "dense"
    #: "none", "fresh", "mixed" or "all": which sequences resume from the cache.
    states: str = "mixed"
    pool_dtype: torch.dtype | None = None
    pool_layout: str = "dense"
    columns: int | None = None
    history: str | None = None
    accepted: tuple[int, ...] | None = None
    #: None scatters the sequences over a larger pool; () passes no indices.
    slots: tuple[int, ...] | None = None
    pad_slot_id: int = -1
    #: Any of read_indices, snapshot_offsets and snapshot_indices, for a pool with these slots.
    forks: dict[str, Any] = field(default_factory=dict)

    @property
    def dims(self) -> dict[str, int]:
        key_dim, value_dim = self.key_heads * self.head_dim, self.value_heads * self.head_dim
        return {"q_dim": key_dim, "k_dim": key_dim, "v_dim": value_dim}

    @property
    def channels(self) -> int:
        return sum(self.dims.values())

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = (sum(self.lengths) + self.unused_rows) * self.channels
        call = {"dtype": FP32 if self.out_dtype == FP32 else self.dtype, "head_dim": self.head_dim}
        return Case(f"conv/{name}", "causal_conv1d_qkv", cost, self.build, large, call | self.forks)

    def draw(self) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """x, the weight, and the other arguments of a call."""
        count, used = len(self.lengths), sum(self.lengths)
        x = torch.empty(used + self.unused_rows, self.channels, dtype=self.dtype)
        x.normal_().mul_(self.magnitude)
        x[used:] = torch.nan
        weight = (torch.randn(self.channels, self.width) / 2).to(self.weight_dtype or self.dtype)
        options: dict[str, Any] = {"head_dim": self.head_dim, **self.dims}
        if self.bias:
            options["bias"] = torch.randn(self.channels).to(weight.dtype)
        if self.batched:
            x = x.view(count, -1, self.channels)
        elif count > 1 or self.unused_rows:
            options["cu_seqlens"] = case.bounds(self.lengths)
        if self.states == "none":
            return x, weight, options

        pool_size = count if self.slots == () else 2 * count + 1
        pool = torch.randn(pool_size, self.channels, self.columns or self.width - 1)
        slots = torch.randperm(pool_size)[:count]
        if self.slots is not None:
            slots = torch.tensor(self.slots or range(count))
        resumes = torch.arange(count) % 2 == 0
        if self.states != "mixed":
            resumes[:] = self.states == "all"
        pool[slots[~resumes & (slots >= 0)]] = torch.nan
        options |= {
            "conv_states": (pool * self.magnitude).to(self.pool_dtype or self.dtype),
            "cache_indices": None if self.slots == () else slots,
            "has_initial_state": resumes if self.states == "mixed" else self.states == "all",
            "num_accepted_tokens": self.accepted and torch.tensor(self.accepted, dtype=torch.int32),
            "history": self.history,
            "pad_slot_id": self.pad_slot_id,
            **self.forks,
        }
        return x, weight, options

    def build(self) -> Trial:
        x, weight, options = self.draw()
        pool = options.pop("conv_states", None)
        expected_pool = None if pool is None else pool.clone()
        expected = _expected(x, weight, expected_pool, options)

        def trial(device: torch.device) -> float:
            given = case.on_device(options, device)
            states = None if pool is None else placed(pool, device, self.pool_layout)
            outputs = causal_conv1d_qkv(
                placed(x, device, self.layout, x.ndim - 2),
                weight.to(device),
                conv_states=states,
                out_dtype=self.out_dtype,
                **given,
            )
            if states is not None and expected_pool is not None:
                case.require_same("conv_states", states, expected_pool)
            for name, actual, exact in zip("qkv", outputs, expected, strict=True):
                case.require_like(name, actual, exact.shape, self.out_dtype)
            return case.worst(*map(_share_of_tolerance, outputs, expected))

        return trial


def _expected(
    x: Tensor, weight: Tensor, pool: Tensor | None, options: dict[str, Any]
) -> list[Tensor]:
    """The float64 outputs, computed a few heads at a time. Updates `pool`."""
    head_dim, bias = options["head_dim"], options.get("bias")
    step = max(1, _SLAB // max(1, x.shape[:-1].numel() * head_dim))
    outputs, first = [], 0
    for part, name in enumerate(("q_dim", "k_dim", "v_dim")):
        out = torch.empty(*x.shape[:-1], options[name] // head_dim, head_dim, dtype=torch.float64)
        for heads in torch.split(out, step, dim=-2):
            size = heads.shape[-2] * head_dim
            channels = slice(first, first + size)
            slab: dict[str, Any] = options | {"q_dim": 0, "k_dim": 0, "v_dim": 0, name: size}
            slab["bias"] = None if bias is None else bias[channels]
            slab["conv_states"] = None if pool is None else pool[:, channels]
            exact = reference.causal_conv1d_qkv(x[..., channels].double(), weight[channels], **slab)
            heads.copy_(exact[part])
            first += size
        outputs.append(out)
    return outputs


def _share_of_tolerance(actual: Tensor, exact: Tensor) -> float:
    if exact.numel() == 0:
        return 0.0
    floor = 1e-5 * max(float(exact.max()), -float(exact.min())) + 1e-7
    slabs = zip(*(torch.split(t.cpu().flatten(), _SLAB) for t in (actual, exact)), strict=True)
    rtol = _RTOL[actual.dtype]
    return case.worst(*(((a - e).abs_() / e.abs().mul_(rtol).add_(floor)).max() for a, e in slabs))


def _qwen(model: str, tp: int, lengths: tuple[int, ...], out_dtype: torch.dtype) -> Conv:
    key_heads, value_heads = QWEN_HEADS[model]
    return Conv(lengths, key_heads // tp, value_heads // tp, out_dtype=out_dtype)


def _matrix() -> Iterator[Case]:
    batches = {"one": (67,), "ragged": (1, 2, 19, 45)}
    for model, tp, out, batch, states, values in product(
        QWEN_HEADS, TP_SIZES, (FP16, BF16), batches, ("fresh", "mixed"), _MAGNITUDES
    ):
        spec = replace(
            _qwen(model, tp, batches[batch], out), states=states, magnitude=_MAGNITUDES[values]
        )
        yield spec.named(f"matrix/{model}-tp{tp}-{DTYPE_NAMES[out]}-{batch}-{states}-{values}")


def _large() -> Iterator[Case]:
    shapes = [
        ("0.8B", 1, 2048),
        ("0.8B", 16, 16384),
        ("9B", 2, 4096),
        ("9B", 8, 8191),
        ("27B", 2, 2048),
        ("27B", 4, 4099),
        ("27B", 16, 16384),
        ("27B", 1, 16384),
    ]
    for (model, tp, tokens), out, ragged in product(shapes, (FP16, BF16), (False, True)):
        lengths = (3, tokens // 3, 1, tokens - tokens // 3 - 4) if ragged else (tokens,)
        name = f"large/{model}-tp{tp}-{tokens}-{DTYPE_NAMES[out]}-{'ragged' if ragged else 'one'}"
        yield _qwen(model, tp, lengths, out).named(name, large=True)


def _contract() -> Iterator[tuple[str, Conv]]:
    for dtype, out in product(DTYPE_NAMES, repeat=2):
        name = f"{DTYPE_NAMES[dtype]}-to-{DTYPE_NAMES[out]}"
        yield name, Conv(dtype=dtype, out_dtype=out, bias=True)
    for dtype in (FP16, FP32):
        yield f"{DTYPE_NAMES[dtype]}-pool", Conv(pool_dtype=dtype)
    for width in (2, 3):
        yield f"width-{width}", Conv(width=width, bias=True)
    for head_dim in (1, 24, 64, 100, 256, 1100):
        yield f"head-dim-{head_dim}", Conv((5, 0, 40), 2, 3, head_dim)
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield f"x-{layout}", Conv(layout=layout)
        yield f"pool-{layout}", Conv(pool_layout=layout)
    yield "fp32-weight", Conv(weight_dtype=FP32, bias=True)
    yield "no-cache", Conv(states="none")
    yield "no-indices", Conv(slots=(), states="all")
    yield "no-tokens", Conv((0,))
    yield "empty-sequences", Conv((0, 9, 0, 0, 3, 0))
    yield "unused-rows", Conv((7, 20), unused_rows=11)
    yield "only-values", Conv(key_heads=0)
    yield "long", Conv((700,), states="all")
    yield "batched", Conv((21,) * 3, batched=True, layout="sliced")
    yield "decode", Conv((1,) * 9, batched=True, states="all", pool_layout="transposed")
    yield "padding", Conv((4, 5, 6, 7, 8), slots=(-1, 3, -1, 0, 2))
    yield "padding-slot-0", Conv((4, 5, 6, 7, 8), slots=(0, 3, -1, 0, 2), pad_slot_id=0)
    yield "pad-id-without-indices", Conv(slots=(), pad_slot_id=0)
    yield "history-last", Conv(columns=4, history="last", states="all")
    yield "history-last-wide", Conv((1, 5, 8, 30), columns=7, history="last")
    yield "history-first", Conv(columns=6, history="first", pool_layout="transposed")
    forked = Conv(FORKED_LENGTHS, slots=FORKED_SLOTS, forks=FORKS)
    yield "snapshots", forked
    reading = replace(forked, forks={"read_indices": FORKS["read_indices"]})
    yield "read-slots", reading
    yield "read-slots-history-last", replace(reading, columns=7, history="last")
    yield "snapshots-history-last", replace(forked, columns=7, history="last", pool_dtype=FP32)
    yield "snapshots-history-first", replace(forked, columns=6, history="first", width=3)
    verify = Conv((4, 4, 2, 1), columns=6, history="first", accepted=(1, 4, 2, 3), states="all")
    yield "verify", replace(verify, pool_layout="transposed")
    yield "verify-mixed", replace(verify, states="mixed", slots=(2, 5, -1, 1))
    yield (
        "verify-read-slots",
        replace(verify, slots=(1, 2, 3, 4), forks={"read_indices": (0, 0, 3, 7)}),
    )
    yield "verify-width-2", replace(verify, width=2, columns=4)


def _gradients(
    lengths: Sequence[int],
    dtype: torch.dtype,
    dims: tuple[int, int, int, int] = (128, 128, 256, 128),
    width: int = 4,
    *,
    packed: bool = True,
    extras: bool = True,
    layout: str = "dense",
) -> Trial:
    channels, used = sum(dims[:3]), sum(lengths)
    x = torch.randn((used + 3, channels) if packed else (len(lengths), lengths[0], channels))
    arguments: Arguments = dict(zip(("q_dim", "k_dim", "v_dim", "head_dim"), dims, strict=True))
    if packed:
        x[used:], arguments["cu_seqlens"] = torch.nan, case.bounds(lengths)
    arguments |= {"x": x.to(dtype), "weight": torch.randn(channels, 1, width).to(dtype)}
    if extras:
        history = torch.randn(len(lengths), channels, width - 1).to(dtype)
        arguments |= {"bias": torch.randn(channels), "initial_states": history}
    weights = [torch.randn(*x.shape[:-1], n // dims[3], dims[3]).to(dtype) for n in dims[:3]]
    layouts = {"x": lambda t, device: placed(t, device, layout, t.ndim - 2)}
    definition = reference.causal_conv1d_qkv
    return gradient_trial(causal_conv1d_qkv, definition, arguments, weights, layouts)


def _gradient_cases() -> Iterator[Case]:
    def named(
        name: str, lengths: Sequence[int], dtype: torch.dtype, *sizes: Any, **options: Any
    ) -> Case:
        dims = sizes[0] if sizes else (128, 128, 256, 128)
        build = partial(_gradients, lengths, dtype, *sizes, **options)
        call, cost = {"dtype": dtype, "head_dim": dims[3]}, sum(lengths) * sum(dims[:3])
        forward = Case(f"conv/{name}", "causal_conv1d_qkv", cost, build, "large" in name, call)
        return gradient_case(forward, build)

    # Sequences end on, before and after the CPU's tiles and tasks.
    ragged = [b - a for a, b in pairwise((0, 0, 1, 3, 35, 255, 256, 256, 258, 300, 300))]
    for dtype, name in DTYPE_NAMES.items():
        yield named(f"{name}-packed", ragged, dtype)
        yield named(f"{name}-batched", (41, 41), dtype, packed=False, extras=False)
    for dims, width in product(((10, 5, 15, 5), (0, 0, 1100, 100), (300, 300, 0, 300)), (2, 3)):
        yield named(f"{'-'.join(map(str, dims))}-w{width}", (1, 270, 0, 2), FP32, dims, width)
    for layout in ("sliced", "unaligned", "transposed"):
        yield named(layout, (9, 30), BF16, layout=layout)
    yield named("large/0.8B", (2048,), FP32, (2048, 2048, 2048, 128), packed=False)


def cases() -> Iterator[Case]:
    yield from (spec.named(name) for name, spec in _contract())
    yield from _matrix()
    yield from _large()
    yield from _gradient_cases()
