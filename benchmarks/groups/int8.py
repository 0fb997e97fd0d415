"""How far `quantize` moves a trained model's next-token distribution from fp32's."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

import prefillkit
from prefillkit.bench.model.race import agreement, prefill
from prefillkit.bench.model.source import Source

from ..figures import ROOT, Figure, Row

_MODEL, _TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
#: A model wrote it for this benchmark, so no model has learnt it by heart.
_TEXT = ROOT / "benchmarks/prose.txt"


def _int8_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What a patched model runs, here for one that `patch` does not take."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return prefillkit.ops.causal_attention(q, k, v, scale=scaling, int8=True), None


def rows(rounds: int) -> Iterator[Row]:
    source = Source(_MODEL, dtype="float32")
    model, ids = source.load(), source.prompt(_TOKENS, _TEXT)
    exact = prefill(model, ids, kept=_TOKENS)
    prefillkit.quantize(model)
    AttentionInterface.register("int8", _int8_attention)
    for what, attention in (("Linears", "sdpa"), ("Linears and attention", "int8")):
        model.set_attn_implementation(attention)
        found = agreement(prefill(model, ids, kept=_TOKENS), exact)
        yield {
            "In int8": what,
            "KL from fp32": Figure(found.kl, "nats"),
            "Same top token": Figure(found.same_top_token, "share"),
        }
