"""Graph capture: a replay on new values and new indices must equal an ordinary call on them.

Each call is captured cold first, when neither its kernels nor the library's CUDA runtime may have
been loaded. Then it is captured warm, when Python repeats it from a recording.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prefillkit import ops
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.gating.case import Trial, require_same
from prefillkit.ops.sparse_attention.cases import Attention
from prefillkit.ops.transpose_quant.cases import Quant

from ..gates.cases import Case

Spec = Conv | Delta | Quant | Attention | Norm
Call = Callable[[], Sequence[Tensor]]
#: Records a call, and gives a function that replays it and returns its outputs.
Capture = Callable[[Call], Call]


def capture_graph(call: Call) -> Call:
    # Capture runs on its own stream and forbids waiting, so it checks both.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return outputs

    return replay


def arguments_of(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, Conv):
        x, weight, options = spec.draw()
        return {"x": x, "weight": weight, **options}
    if isinstance(spec, Quant):
        return {"x": spec.draw(), "tokens_per_expert": list(spec.counts)}
    if isinstance(spec, Attention):
        return spec.draw()
    if isinstance(spec, Norm):
        return dict(zip(("x", "weight", "gate"), spec.draw(), strict=True))
    states, options = spec.draw_states()
    tokens = dict(zip(("q", "k", "v", "g", "beta"), spec.draw_tokens(), strict=True))
    return {**tokens, "states": states, **options}


def results_of(spec: Spec, arguments: dict[str, Any]) -> Sequence[Tensor]:
    """The outputs, and the pool."""
    if isinstance(spec, Conv):
        return [*ops.causal_conv1d_qkv(**arguments), arguments["conv_states"]]
    if isinstance(spec, Quant):
        outs, scales = ops.fused_transpose_split_quant(**arguments)
        return [*outs, *scales]
    if isinstance(spec, Attention):
        return [ops.sparse_attention(**arguments)]
    if isinstance(spec, Norm):
        return [gated_norm(**arguments, eps=spec.eps, weight_offset=spec.weight_offset)]
    if spec.states == "update":
        return [ops.gated_delta_rule_update(**arguments), arguments["states"]]
    return [ops.chunk_gated_delta_rule(**arguments)[0], arguments["states"]]


def _build(captured: Spec, replayed: Spec, capture: Capture, earlier_calls: int) -> Trial:
    drawn = arguments_of(captured), arguments_of(replayed)

    def trial(device: torch.device) -> float:
        static, fresh = (
            {k: v.to(device, copy=True) if torch.is_tensor(v) else v for k, v in arguments.items()}
            for arguments in drawn
        )
        for _ in range(earlier_calls):
            results_of(captured, static)
        replay = capture(partial(results_of, captured, static))
        for name, value in fresh.items():
            if torch.is_tensor(value):
                static[name].copy_(value)
        for actual, expected in zip(replay(), results_of(replayed, fresh), strict=True):
            require_same("a replayed result", actual, expected.cpu())
        return 0.0

    return trial


def graph_cases(capture: Capture = capture_graph) -> list[Case]:
    conv = Conv((30, 1, 50), slots=(0, 1, 2))
    chunk = Delta((30, 1, 50), states="pool", slots=(0, 1, 2))
    split = Delta((1000, 600), heads=1, states="pool", slots=(0, 1))
    update = Delta((2, 2), states="update", slots=((0, 1), (2, 3)), accepted=(1, 1))
    attention = Attention(3, hides=True)
    decode = replace(attention, selector="range", entries=700)
    # Each pair has the same shapes, as a padded batch does.
    pairs: dict[str, tuple[Spec, Spec]] = {
        "conv": (conv, replace(conv, lengths=(5, 60, 7), unused_rows=9, slots=(2, -1, 0))),
        "chunk": (chunk, replace(chunk, lengths=(5, 60, 7), unused_rows=9, slots=(2, -1, 0))),
        "split": (split, replace(split, lengths=(3, 1500), unused_rows=97, slots=(1, 0))),
        "verify": (update, replace(update, slots=((3, 0), (1, 2)), accepted=(2, 1))),
        "attention": (attention, replace(attention, window=21)),
        "attention-in-parts": (decode, replace(decode, window=21)),
        "quant": (Quant(columns=256), Quant(columns=256)),
        "norm": (Norm(), Norm()),
    }
    return [
        replace(
            first.named(f"graph/{name}-{warmth}"),
            build=partial(_build, first, second, capture, earlier_calls),
        )
        for warmth, earlier_calls in (("cold", 0), ("warm", 2))
        for name, (first, second) in pairs.items()
    ]
