"""On a release that was not tested, each part must first agree with vLLM's own code."""

import dataclasses
from unittest import mock

import pytest
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

from prefillkit._vllm import attention, delta_rule, linear
from tests.vllm.engines import WIDE, running
from tests.vllm.test_engine import (
    DENSE,
    NEXT,
    NGRAM,
    assert_fused,
    operators_called,
    with_arguments,
)


@pytest.fixture(autouse=True)
def _untested_release():
    with mock.patch("_prefillkit_vllm._release", return_value="99.0.0"):
        yield


def start(checkpoint, **options):
    return running(checkpoint(DENSE, **WIDE), **{"dtype": "bfloat16"} | options)


@pytest.mark.parametrize(
    "options",
    [{"enable_prefix_caching": True}, {"speculative_config": dict(NGRAM)}, {"dtype": "float16"}],
    ids=["prefix-cache", "drafts", "fp16"],
)
def test_this_release_passes(checkpoint, options):
    with start(checkpoint, **options) as engine:
        assert_fused(engine)


def test_the_experts_pass(checkpoint):
    with running(checkpoint(NEXT, **WIDE), dtype="float16") as engine:
        assert_fused(engine)
        assert engine.log[0].endswith("3 expert layers")
        assert "prefillkit::_routed_experts" in operators_called(engine)
        assert engine.errors().max() < 0.01


def doubled(owner, name):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: real(*args, **kwargs).mul_(2))


def test_what_differs_is_left_alone(checkpoint):
    faults = doubled(CPUAttentionBackendImpl, "forward"), doubled(UnquantizedLinearMethod, "apply")
    # In fp16, all three parts are wanted on every chip.
    with faults[0], faults[1], start(checkpoint, dtype="float16") as engine:
        done, *left = engine.log[0].split("; ")
        assert done.endswith("replaced 2 linear-attention layers")
        for part, line in zip((attention, linear), left, strict=True):
            assert part.NAME.lower() in line and "differ from this release's by 50%" in line
        called = " ".join(operators_called(engine))
        assert "conv1d" in called and "attention" not in called and "linear" not in called


@pytest.mark.parametrize(
    ("operator", "fault"),
    [
        ("causal_conv1d_qkv", {"has_initial_state": False}),
        ("chunk_gated_delta_rule", {"has_initial_state": False}),
        ("gated_delta_rule_update", {"num_accepted_tokens": None}),
    ],
)
def test_a_delta_rule_that_differs_is_left_alone(checkpoint, operator, fault):
    speculating = start(checkpoint, speculative_config=dict(NGRAM))
    with with_arguments(operator, **fault), speculating as engine:
        assert 'delta rule part to vLLM, because of ValueError("its results differ' in engine.log[0]


def test_a_new_duty_is_noticed(monkeypatch):
    """As `checkpoint` was new in 0.36: a field that vLLM's CPU code reads, and we would not."""
    delta_rule._refuse_new_duties()
    fields = ["read_only_on_a_gpu", "width"]
    monkeypatch.setattr(
        delta_rule.stock, "GDNAttentionMetadata", dataclasses.make_dataclass("Metadata", fields)
    )
    with pytest.raises(ValueError, match=r"also reads width$"):
        delta_rule._refuse_new_duties()
