"""No slow 16-bit matmul is left in a patched prefill, and decode is left alone."""

import copy

import pytest
import torch

import prefillkit
from prefillkit.models.linear import dense
from tests.models.qwen3_5.tiny import (
    build,
    ids,
    logits,
    pair,
)
from tests.models.qwen3_5.tiny import no_grad as no_grad

MATMULS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::_grouped_mm"}


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (torch.bfloat16,))
    # As for a long prompt, at a level where the kernel takes only short ones.
    monkeypatch.setattr(dense, "_MOST_ROWS", 0)


def matmul_dtypes(model, tokens):
    with torch.profiler.profile(record_shapes=True) as profile:
        model(tokens)
    events = profile.profiler.kineto_results.events()
    # A matrix times a vector, as in the shared expert's gate, is not slow.
    return {e.dtypes()[0] for e in events if e.name() in MATMULS and e.shapes()[1][-1] > 1}


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_attention_routers_and_experts_are_widened(experts):
    # Every token goes to every expert, so each has enough rows and no choice can flip.
    options = {"attn_implementation": "eager", "experts_implementation": experts}
    stock, patched = (m.bfloat16() for m in pair("Qwen3_5Moe", num_experts_per_tok=4, **options))
    assert matmul_dtypes(patched, ids(2, 20)) == {"float"}
    exact = logits(copy.deepcopy(stock).float(), ids(2, 20))
    theirs, ours = ((logits(model, ids(2, 20)) - exact).norm() for model in (stock, patched))
    assert ours <= theirs
    assert "c10::BFloat16" in matmul_dtypes(prefillkit.unpatch(patched), ids(2, 20))


def test_experts_with_few_tokens_or_none():
    stock, patched = (m.bfloat16().model.layers[0].mlp.experts for m in pair("Qwen3_5Moe"))
    hidden, weights = torch.randn(30, 64).bfloat16(), torch.rand(30, 2).bfloat16()
    chosen = torch.tensor([[0, 3]] * 27 + [[2, 0]] * 3)
    theirs, ours = (experts(hidden, chosen, weights) for experts in (stock, patched))
    assert ((ours - theirs).norm(dim=1) < 0.01 * theirs.norm(dim=1)).all()


def test_experts_with_a_product_for_each_token_are_left_to_torch():
    model = prefillkit.patch(build("Qwen3_5Moe", experts_implementation="batched_mm")).bfloat16()
    hidden, weights = torch.randn(30, 64).bfloat16(), torch.rand(30, 2).bfloat16()
    with torch.profiler.profile() as profile:
        model.model.layers[0].mlp.experts(hidden, torch.tensor([[0, 3]] * 30), weights)
    assert sum(event.name == "aten::bmm" for event in profile.events()) == 2


def test_decode_keeps_torchs_matmul():
    model = prefillkit.patch(build("Qwen3_5Moe")).bfloat16()
    with torch.profiler.profile() as profile:
        model(ids(1, 1))
    assert not any(event.name == "prefillkit::_linear" for event in profile.events())
