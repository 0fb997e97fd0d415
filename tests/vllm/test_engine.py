"""The plugin in a real engine. vLLM's CPU layer takes only bf16, so transformers is the oracle."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.core.sched.scheduler import Scheduler

import prefillkit
from prefillkit import ops
from prefillkit._vllm import fuse, layers, policy
from prefillkit.models.linear.dense import is_slow
from tests.vllm.engines import PROMPTS, TOLERANCE, running, words

DENSE, NEXT = "Qwen3_5ForCausalLM", "Qwen3NextForCausalLM"
REPLACED = f"prefillkit {prefillkit.__version__} replaced 2 linear-attention layers"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM |= {"prompt_lookup_max": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
#: vLLM's own kernels refuse smaller heads.
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def assert_fused(engine):
    assert len(engine.log) == 1 and engine.log[0].startswith(REPLACED), engine.log


def operators_called(engine):
    with torch.profiler.profile() as profile:
        engine.errors([words(20)], tokens=2)
    return {event.name for event in profile.events() if "prefillkit" in event.name}


def with_arguments(operator, **fault):
    real = getattr(ops, operator)
    return mock.patch.object(ops, operator, lambda *args, **kwargs: real(*args, **kwargs | fault))


def rms(errors):
    return errors.square().mean().sqrt()


class TestBatching:
    @pytest.fixture(scope="class")
    def engine(self, checkpoint):
        with running(checkpoint(DENSE)) as engine:
            yield engine

    def test_one_line_is_logged_and_the_operators_run(self, engine):
        assert_fused(engine)
        called = " ".join(operators_called(engine))
        for part in ("conv1d", "chunk", "update", "gated_norm"):
            assert part in called

    def test_continuous_batching_and_chunked_prefill(self, engine):
        assert engine.errors(PROMPTS * 2).max() < TOLERANCE
        assert engine.seen == {"decodes beside prefills", "resumed prefill"}

    @pytest.mark.parametrize("operator", ["causal_conv1d_qkv", "chunk_gated_delta_rule"])
    def test_a_forgotten_state_is_noticed(self, engine, operator):
        with with_arguments(operator, has_initial_state=False):
            assert engine.errors([words(150)]).max() > 100 * TOLERANCE


class TestSpeculation:
    @pytest.fixture(scope="class", params=[NGRAM, MTP], ids=["ngram", "mtp"])
    def engine(self, checkpoint, request):
        with running(checkpoint(DENSE), speculative_config=dict(request.param)) as engine:
            yield engine

    def test_drafts(self, engine):
        assert_fused(engine)
        assert engine.errors(tokens=30).max() < TOLERANCE
        assert engine.seen >= {"drafts beside prefills", "accepted drafts", "resumed prefill"}

    def test_a_prompt_of_one_token_does_not_inherit_a_state(self, engine):
        prompts = [words(9), *([word % 6] for word in range(16))]
        assert engine.errors(prompts).max() < TOLERANCE
        with mock.patch.object(layers._Builder, "_clear_new_slots"):
            assert not engine.errors(prompts).max() < 100 * TOLERANCE

    def test_ignoring_what_was_accepted_is_noticed(self, engine):
        with with_arguments("gated_delta_rule_update", num_accepted_tokens=None):
            assert engine.errors(PROMPTS[:3], tokens=30).max() > 100 * TOLERANCE


def assert_survives_preemption(engine):
    preempt = Scheduler._preempt_request
    with mock.patch.object(Scheduler, "_preempt_request", autospec=True) as spy:
        spy.side_effect = preempt
        assert engine.errors([words(20, n) for n in range(6)], tokens=110).max() < TOLERANCE
    assert spy.called


# Not with speculation: for the two together vLLM calls a Triton kernel that the CPU lacks.
def test_prefix_caching_and_preemption(checkpoint):
    options = {"enable_prefix_caching": True, "num_gpu_blocks_override": 22}
    with running(checkpoint(DENSE), **options) as engine:
        assert_fused(engine)
        shared = words(128)
        assert engine.errors([shared + words(5)]).max() < TOLERANCE
        assert engine.errors([shared + words(n) for n in (1, 9, 40)]).max() < TOLERANCE
        assert all(output.num_cached_tokens for output in engine.outputs)
        assert_survives_preemption(engine)


@pytest.mark.parametrize("speculation", [NGRAM, MTP], ids=["ngram", "mtp"])
def test_preemption_while_speculating(checkpoint, speculation):
    options = {"speculative_config": dict(speculation), "num_gpu_blocks_override": 28}
    with running(checkpoint(DENSE), **options) as engine:
        assert_fused(engine)
        assert_survives_preemption(engine)


@pytest.mark.parametrize(
    "name", [NEXT, "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
)
def test_other_architectures(checkpoint, name):
    with running(checkpoint(name), language_model_only=True) as engine:
        assert_fused(engine)
        assert engine.errors().max() < TOLERANCE


def test_the_other_layout_of_the_convolutions_pool(checkpoint, monkeypatch, request):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    get_conv_state_layout.cache_clear()
    request.addfinalizer(get_conv_state_layout.cache_clear)
    with running(checkpoint(DENSE)) as engine:
        assert_fused(engine)
        assert engine.model.model.layers[0].linear_attn.kv_cache[0].shape[-1] == 3
        assert engine.errors().max() < TOLERANCE


def test_the_cuda_layer_on_cpu_tensors(checkpoint, monkeypatch):
    """vLLM's `forward_cuda` is plain torch around the one step that this layer replaces."""
    monkeypatch.setattr(fuse, "CpuLayer", layers.CudaLayer)
    with running(checkpoint(NEXT)) as engine:
        for layer in engine.model.modules():
            if isinstance(layer, layers.CudaLayer):
                layer._forward_method = layer.forward_cuda
        assert engine.errors().max() < TOLERANCE
        assert engine.seen == {"decodes beside prefills", "resumed prefill"}


class TestBesideStock:
    @pytest.fixture(scope="class")
    def stock(self, checkpoint):
        declining = mock.patch.object(policy, "obstacle", return_value="of a test")
        with declining, running(checkpoint(DENSE, **WIDE), dtype="bfloat16") as engine:
            assert engine.log == ["prefillkit changes nothing, because of a test"]
            assert not operators_called(engine)
            assert not engine.llm.llm_engine.vllm_config.additional_config
            return rms(engine.errors(tokens=40))

    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_16_bits_are_as_accurate(self, checkpoint, stock, dtype):
        with running(checkpoint(DENSE, **WIDE), dtype=dtype) as engine:
            assert_fused(engine)
            # The engines soon choose different tokens, which alone moves the error a little.
            assert rms(engine.errors(tokens=40)) < 1.1 * stock
            gains = is_slow(torch.ones(1, dtype=getattr(torch, dtype)))
            assert engine.log[0].endswith(f" {15 if gains else 0} Linear layers")
            assert ("vllm::prefillkit_linear" in operators_called(engine)) == gains

    def test_compiled(self, checkpoint, stock, monkeypatch):
        monkeypatch.delenv("TORCH_COMPILE_DISABLE")
        monkeypatch.setattr("torch._dynamo.config.disable", False)
        with running(checkpoint(DENSE, **WIDE), dtype="bfloat16", enforce_eager=False) as engine:
            assert_fused(engine)
            assert engine.model.model.aot_compiled_fn is not None
            monkeypatch.setattr("torch._dynamo.config.disable", True)
            assert rms(engine.errors(tokens=40)) < 1.1 * stock
            assert engine.seen == {"decodes beside prefills", "resumed prefill"}

            config = engine.model.model.vllm_config
            key = config.compute_hash()
            with mock.patch.object(config, "additional_config", {}):
                assert config.compute_hash() != key, "a stock graph on disk would be loaded"


class OtherPlugin(QwenGatedDeltaNetAttention):
    pass


@pytest.mark.parametrize(
    ("name", "trouble", "reason"),
    [
        ("Qwen3ForCausalLM", nullcontext(), "it was not tested with Qwen3ForCausalLM"),
        (
            DENSE,
            mock.patch.object(ops, "gated_delta_rule_update", side_effect=ValueError("too wide")),
            "its kernels refuse this model: too wide",
        ),
        (
            DENSE,
            mock.patch.object(fuse, "faster_methods", side_effect=OSError("no library")),
            "of OSError('no library')",
        ),
        (
            DENSE,
            mock.patch.dict(
                "vllm.model_executor.custom_op.op_registry_oot",
                QwenGatedDeltaNetAttention=OtherPlugin,
            ),
            f"{__name__} has replaced the linear attention or its norm",
        ),
    ],
    ids=["model", "kernels", "installation", "plugin"],
)
def test_an_engine_that_it_cannot_take_still_serves(checkpoint, name, trouble, reason):
    with trouble, running(checkpoint(name, **WIDE), dtype="bfloat16") as engine:
        assert engine.log == [f"prefillkit changes nothing, because {reason}"]
        assert not operators_called(engine)
