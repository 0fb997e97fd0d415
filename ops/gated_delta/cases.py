"""Accuracy cases for chunk_gated_delta_rule and gated_delta_rule_update."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from .. import gated_delta
from ..runtime.gating import case
from ..runtime.gating.case import (
    BF16,
    DTYPE_NAMES,
    FP16,
    FP32,
    QWEN_HEADS,
    Case,
    Mismatch,
    Trial,
    placed,
)
from ..runtime.gating.forks import FORKED_LENGTHS, FORKED_SLOTS, FORKS
from . import reference

_ORDINARY = {BF16: 6e-3, FP16: 1e-3, FP32: 1e-5}
_HARD = {BF16: 4e-2, FP16: 5e-3, FP32: 2e-4}
_HARD_GATES = ("identical-keys", "extreme")
_LARGEST_ERROR = 2**-8
#: The heads of a shorter sequence are judged together.
_FEW_TOKENS = 16
_RAW_DECAY, _RAW_BETA = ("use_gate_in_kernel", "A_log"), ("use_beta_sigmoid_in_kernel",)
RAW_GATES = (*_RAW_DECAY, "dt_bias", *_RAW_BETA, "allow_neg_eigval")


@dataclass(frozen=True)
class Delta:
    lengths: tuple[int, ...] = (150,)
    key_heads: int = 1
    heads: int = 2
    key_size: int = 128
    value_size: int = 128
    dtype: torch.dtype = BF16
    beta_dtype: torch.dtype | None = None
    #: "slow" or "fast" decay, or one of _HARD_GATES.
    gates: str = "slow"
    #: The keywords with which g and beta are raw projections: any of RAW_GATES.
    raw: tuple[str, ...] = ()
    #: With `l2norm`. At 1e-4, a head's sum of squares is near the norm's epsilon.
    key_magnitude: float = 1.0
    value_magnitude: float = 1.0
    state_magnitude: float = 0.1
    l2norm: bool = False
    scale: float | None = None
    batched: bool = False
    unused_rows: int = 0
    layout: str = "dense"
    #: "none" or "initial" for a final state; "pool" or "update" for a pool.
    states: str = "initial"
    state_dtype: torch.dtype = FP32
    state_layout: str = "dense"
    v_first: bool = False
    #: None scatters the sequences over a larger pool; () passes no indices.
    slots: tuple[int, ...] | tuple[tuple[int, ...], ...] | None = None
    accepted: tuple[int, ...] | None = None
    pad_slot_id: int = -1
    #: Any of read_indices, snapshot_offsets and snapshot_indices, for a pool with these slots.
    forks: dict[str, Any] = field(default_factory=dict)

    @property
    def pooled(self) -> bool:
        return self.states in ("pool", "update")

    def named(self, name: str, *, large: bool = False) -> Case:
        update = self.states == "update"
        return Case(
            f"{'update' if update else 'chunk'}/{name}",
            "gated_delta_rule_update" if update else "chunk_gated_delta_rule",
            sum(self.lengths) * self.heads * self.value_size,
            self.build,
            large,
            {"dtype": self.dtype, "K": self.key_size, "V": self.value_size, **self.forks},
        )

    def draw_tokens(self) -> list[Tensor]:
        """q, k, v, g and beta."""
        used = sum(self.lengths)
        rows = used + self.unused_rows
        q, k = torch.randn(2, rows, self.key_heads, self.key_size) * self.key_magnitude
        if not self.l2norm:
            q, k = normalize(q, dim=-1), normalize(k, dim=-1)
        v = torch.randn(rows, self.heads, self.value_size) * self.value_magnitude
        beta = torch.randn(rows, self.heads).sigmoid()
        g = -0.004 * torch.rand(rows, self.heads)
        if self.gates == "fast":
            g = logsigmoid(torch.randn_like(g))
        elif self.gates == "identical-keys":
            k, g, beta = k[:1].expand_as(k), torch.zeros_like(g), 0.9 + 0.1 * beta
        elif self.gates == "extreme":
            g = torch.where(torch.rand_like(g) < 0.1, -316.0, g)
        if "A_log" in self.raw:
            # Both tails of softplus too, where a naive formula rounds to zero or overflows.
            g = (3 * torch.randn_like(g)).to(self.dtype)
            g[::17], g[5::17] = -30, 100
        if "use_beta_sigmoid_in_kernel" in self.raw:
            beta = 2 * torch.randn_like(beta)
            beta[3::19], beta[7::19] = -100, 100
        tokens = [t.to(self.dtype, copy=True) for t in (q, k, v)]
        tokens += [g, beta.to(self.beta_dtype or self.dtype)]
        for tensor in tokens:
            tensor[used:] = torch.nan
        batch = len(self.lengths) if self.batched else 1
        return [t.unflatten(0, (batch, rows // batch)) for t in tokens]

    def draw_gate_option(self, name: str) -> Tensor | bool:
        if name == "A_log":
            return torch.linspace(-7, -4, self.heads)
        return torch.randn(self.heads, 2).to(self.dtype)[:, 0] if name == "dt_bias" else True

    def draw_states(self) -> tuple[Tensor, dict[str, Any]]:
        """The initial states or the pool, and the other arguments of a call."""
        count = len(self.lengths)
        options: dict[str, Any] = {
            "scale": self.scale,
            "use_qk_l2norm_in_kernel": self.l2norm,
            "state_v_first": self.v_first,
            "pad_slot_id": self.pad_slot_id,
            **self.forks,
        }
        options |= {name: self.draw_gate_option(name) for name in self.raw}
        if not self.batched and (count > 1 or self.unused_rows):
            options["cu_seqlens"] = case.bounds(self.lengths)
        pool_size, slots = count, torch.arange(count)
        if self.pooled and self.slots != ():
            slots = torch.tensor(self.slots) if self.slots else torch.randperm(count + 2)[:count]
            pool_size, options["state_indices"] = int(slots.max()) + 2, slots
        states = torch.randn(pool_size, self.heads, self.key_size, self.value_size)
        if self.states == "pool":
            options["has_initial_state"] = resumes = torch.arange(count) % 2 == 0
            states[slots[~resumes & (slots >= 0)]] = torch.nan
        if self.accepted:
            options["num_accepted_tokens"] = torch.tensor(self.accepted, dtype=torch.int32)
        states = (states * self.state_magnitude).to(self.state_dtype)
        return (states.mT.contiguous() if self.v_first else states), options

    def call(
        self, module: ModuleType, tokens: list[Tensor], states: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """The output, and the final states or the pool."""
        if self.states == "update":
            return module.gated_delta_rule_update(*tokens, states, **options), states
        if self.states == "pool":
            return module.chunk_gated_delta_rule(*tokens, states=states, **options)[0], states
        out, final = module.chunk_gated_delta_rule(
            *tokens,
            initial_state=states if self.states == "initial" else None,
            output_final_state=True,
            state_dtype=FP32 if states.dtype == torch.float64 else self.state_dtype,
            **options,
        )
        return out, final

    def build(self) -> Trial:
        tokens, (before, options) = self.draw_tokens(), self.draw_states()
        exact_out, exact_states = self.call(
            reference, [t.double() for t in tokens], before.double(), options
        )
        untouched = (exact_states.nan_to_num() == before.nan_to_num()).flatten(1).all(1)

        def trial(device: torch.device) -> float:
            given = case.on_device(options, device)
            inputs = [placed(t, device, self.layout, axis=1) for t in tokens]
            start = placed(before, device, self.state_layout)
            out, states = (t.cpu() for t in self.call(gated_delta, inputs, start, given))
            case.require_like("o", out, exact_out.shape, self.dtype)
            if not self.pooled:
                case.require_like("final_state", states, before.shape, self.state_dtype)
                case.require_same("initial_state", start, before)
            case.require_same("a state without tokens", states[untouched], before[untouched])
            errors = (states.double() - exact_states)[~untouched].flatten(2).norm(dim=2)
            # A 16-bit state is rounded once more, whatever the input's precision.
            limit = max(self.tolerance, _ORDINARY[self.state_dtype])
            state_shares = errors / exact_states[~untouched].flatten(2).norm(dim=2) / limit
            return case.worst(state_shares, *self.output_shares(out, exact_out))

        return trial

    @property
    def tolerance(self) -> float:
        return (_HARD if self.gates in _HARD_GATES else _ORDINARY)[self.dtype]

    def output_shares(self, out: Tensor, exact: Tensor) -> Iterator[Tensor]:
        parts = [*self.lengths, self.unused_rows]
        for actual, wanted in zip(
            *(t.flatten(0, 1).split_with_sizes(parts) for t in (out, exact)), strict=True
        ):
            if not wanted.any():
                if (actual != 0).any():
                    raise Mismatch("padding or an unused row has an output that is not zero")
                continue
            error = actual.double() - wanted
            axes = (0, 1, 2) if len(wanted) < _FEW_TOKENS else (0, 2)
            yield (error.square().sum(axes) / wanted.square().sum(axes)).sqrt() / self.tolerance
            unit_inputs = self.scale is None and self.value_magnitude == 1 and self.key_size == 128
            if unit_inputs and self.gates not in _HARD_GATES:
                yield error.abs().max() / _LARGEST_ERROR


def _norms_and_gates(spec: Delta) -> Iterator[tuple[str, Delta]]:
    yield "l2norm-epsilon", replace(spec, l2norm=True, key_magnitude=1e-4)
    for dtype, name in DTYPE_NAMES.items():
        yield f"{name}-raw-gates", replace(spec, dtype=dtype, raw=RAW_GATES)
    yield "raw-decay", replace(spec, raw=_RAW_DECAY, layout="sliced")
    yield "raw-beta", replace(spec, raw=_RAW_BETA)


def _chunk() -> Iterator[tuple[str, Delta]]:
    ragged = Delta((1, 64, 0, 15, 131))
    for dtype, gates in product(DTYPE_NAMES, ("slow", "fast", *_HARD_GATES)):
        yield f"{DTYPE_NAMES[dtype]}-{gates}", Delta((200,), dtype=dtype, gates=gates)
    for dtype, name in DTYPE_NAMES.items():
        yield f"{name}-ragged", replace(ragged, dtype=dtype)
        yield f"{name}-l2norm", Delta((70,), dtype=dtype, l2norm=True, states="none")
        yield f"{name}-state", Delta((40, 0, 70), heads=1, state_dtype=dtype)
        yield f"{name}-pool", replace(ragged, heads=1, states="pool", state_dtype=dtype)
    for length in (0, 1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129):
        yield f"length-{length}", Delta((length,), heads=1)
    for key_heads, heads in ((1, 3), (2, 2), (3, 6), (5, 5), (1, 64), (64, 64)):
        yield f"heads-{key_heads}-{heads}", Delta((70,), key_heads, heads)
    for (key_size, value_size), dtype in product(
        ((1, 9), (8, 1), (3, 5), (16, 32), (32, 32), (64, 64), (100, 72), (33, 256), (256, 256)),
        (BF16, FP32),
    ):
        spec = Delta((90, 37), 2, 4, key_size, value_size, dtype, v_first=key_size % 2 == 1)
        yield f"{DTYPE_NAMES[dtype]}-size-{key_size}-{value_size}", spec
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield f"tokens-{layout}", Delta((40,), 2, 2, layout=layout)
        yield f"pool-{layout}", Delta((20, 30), states="pool", state_layout=layout)
    yield from _norms_and_gates(Delta((70, 9)))
    yield "no-state", Delta(states="none")
    yield "v-first", replace(ragged, heads=1, v_first=True)
    yield "v-first-pool", replace(ragged, heads=1, v_first=True, states="pool")
    yield "batched", Delta((45,) * 3, batched=True, layout="sliced")
    yield "unused-rows", Delta((20, 50), unused_rows=70)
    yield "fp32-beta", Delta((70,), beta_dtype=FP32)
    yield "no-indices", Delta((20, 30), states="pool", slots=(), pad_slot_id=0)
    yield "padding", Delta((20,) * 5, states="pool", slots=(-1, 3, -1, 0, 2))
    yield "padding-slot-0", Delta((20,) * 5, states="pool", slots=(0, 3, -1, 0, 2), pad_slot_id=0)
    yield "bf16-beyond-fp16-range", Delta((100,), value_magnitude=1e6, state_magnitude=1e6)
    yield "bf16-below-fp16-range", Delta((100,), value_magnitude=1e-9, state_magnitude=1e-9)
    # The outputs are scaled to fit fp16. The state, or what a token writes to it, does not.
    half = Delta((100,), dtype=FP16, scale=1e-3)
    yield "fp16-state-beyond-range", replace(half, state_magnitude=1e6)
    yield (
        "fp16-state-beyond-range-faint-keys",
        replace(half, l2norm=True, key_magnitude=1e-3, value_magnitude=5e3),
    )
    for dtype, name in DTYPE_NAMES.items():
        forked = Delta(FORKED_LENGTHS, dtype=dtype, states="pool", slots=FORKED_SLOTS, forks=FORKS)
        yield f"{name}-snapshots", replace(forked, v_first=dtype == FP16, state_dtype=dtype)
        reads = {"read_indices": FORKS["read_indices"]}
        yield f"{name}-read-slots", replace(forked, heads=1, v_first=dtype == FP16, forks=reads)
    yield "scale", Delta((70,), scale=0.7)
    yield "long", Delta((1100,), heads=1)


def _update() -> Iterator[tuple[str, Delta]]:
    decode = Delta((1,) * 5, 2, 4, batched=True, states="update")
    table = ((3, 1, 7, 5), (0, 2, 9, 4), (-1, -1, -1, -1), (6, 8, -1, -1))
    verify = Delta((4, 3, 2, 2), states="update", slots=table, accepted=(4, 2, 1, 1))
    for (dtype, name), v_first in product(DTYPE_NAMES.items(), (False, True)):
        layout = "v-first" if v_first else "k-first"
        yield f"{name}-{layout}", replace(decode, dtype=dtype, v_first=v_first)
        yield f"{name}-pool-{layout}", replace(decode, state_dtype=dtype, v_first=v_first)
        yield f"verify-{name}-pool-{layout}", replace(verify, state_dtype=dtype, v_first=v_first)
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield f"tokens-{layout}", replace(decode, layout=layout)
        yield f"pool-{layout}", replace(decode, state_layout=layout)
    for (key_size, value_size), v_first in product(((3, 5), (100, 72), (256, 256)), (False, True)):
        spec = replace(verify, key_size=key_size, value_size=value_size, v_first=v_first)
        yield f"size-{key_size}-{value_size}-{'v' if v_first else 'k'}-first", spec
    yield "ragged", Delta((3, 0, 1, 20), states="update", unused_rows=5, gates="fast")
    yield "extreme", Delta((9, 20), states="update", gates="extreme")
    yield from _norms_and_gates(Delta((1, 9), states="update"))
    yield "l2norm", replace(decode, l2norm=True, scale=0.3)
    yield "no-indices", replace(decode, slots=(), pad_slot_id=0)
    yield "padding-slot-0", replace(decode, slots=(0, 3, -1, 0, 2), pad_slot_id=0)
    yield "verify-default-accepted", replace(verify, accepted=None)
    yield "verify-padding-slot-0", replace(verify, pad_slot_id=0)


def _large() -> Iterator[tuple[str, Delta]]:
    for (model, (key_heads, heads)), (tp, dtype) in product(
        QWEN_HEADS.items(), ((1, BF16), (2, FP16), (4, FP32), (8, FP16), (16, BF16))
    ):
        spec = Delta((300, 1, 211), key_heads // tp, heads // tp, dtype=dtype, states="pool")
        yield f"{model}-tp{tp}-{DTYPE_NAMES[dtype]}", spec
    for gates in ("slow", "fast", *_HARD_GATES):
        yield f"27B-tp2-2048-{gates}", Delta((2048,), 8, 24, gates=gates)
    yield "fp32-16384", Delta((16384,), heads=1, dtype=FP32)
    yield "262145-tokens", Delta((262145,), heads=1)


def cases() -> Iterator[Case]:
    yield from (spec.named(name) for name, spec in (*_chunk(), *_update()))
    yield from (spec.named(f"large/{name}", large=True) for name, spec in _large())
