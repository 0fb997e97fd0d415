"""Real engines. vLLM's CPU layer takes only bf16, so transformers is the oracle."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import vllm
from safetensors.torch import load_file
from vllm import SamplingParams
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.core.sched.scheduler import Scheduler

import prefillkit
from _prefillkit_vllm import TESTED_RELEASE
from prefillkit import ops
from prefillkit._vllm import delta_rule, policy
from prefillkit.ops.runtime.library.amx import torch_is_faster_in_bf16
from tests.vllm.engines import PROMPTS, TOLERANCE, WIDE, running, words

DENSE, NEXT = "Qwen3_5ForCausalLM", "Qwen3NextForCausalLM"
REPLACED = f"prefillkit {prefillkit.__version__} replaced 2 linear-attention"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
NGRAM |= {"prompt_lookup_max": 3}
IS_PINNED = vllm.__version__.startswith(TESTED_RELEASE)
#: vLLM 0.36 pads a prompt of one token with drafts, and then prefills the padding too.
DRAFTED = [prompt for prompt in PROMPTS if IS_PINNED or len(prompt) > 1]
MTP = {"method": "mtp", "num_speculative_tokens": 2}


def assert_fused(engine):
    assert len(engine.log) == 1 and engine.log[0].startswith(REPLACED), engine.log
    assert "left" not in engine.log[0]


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
    @classmethod
    def engine(cls, checkpoint):
        with running(checkpoint(DENSE)) as engine:
            yield engine

    def test_one_line_is_logged_and_the_operators_run(self, engine):
        assert_fused(engine)
        called = " ".join(operators_called(engine))
        for part in ("conv1d", "chunk", "update", "causal_attention"):
            assert part in called

    def test_continuous_batching_and_chunked_prefill(self, engine):
        assert engine.errors(PROMPTS * 2).max() < TOLERANCE
        assert engine.seen == {"decodes beside prefills", "resumed prefill"}

    @pytest.mark.parametrize("operator", ["causal_conv1d_qkv", "chunk_gated_delta_rule"])
    def test_a_forgotten_state_is_noticed(self, engine, operator):
        with with_arguments(operator, has_initial_state=False):
            assert engine.errors([words(150)]).max() > 100 * TOLERANCE

    def test_forgotten_keys_are_noticed(self, engine):
        with with_arguments("causal_attention", window=64):
            assert engine.errors([words(150)]).max() > 100 * TOLERANCE


class TestSpeculation:
    @pytest.fixture(scope="class", params=[NGRAM, MTP], ids=["ngram", "mtp"])
    @classmethod
    def engine(cls, checkpoint, request):
        with running(checkpoint(DENSE), speculative_config=dict(request.param)) as engine:
            yield engine

    def test_drafts(self, engine):
        assert_fused(engine)
        assert engine.errors(DRAFTED, tokens=30).max() < TOLERANCE
        assert engine.seen >= {"drafts beside prefills", "accepted drafts", "resumed prefill"}

    @pytest.mark.skipif(not IS_PINNED, reason="vLLM's newer runner has a fault of its own here")
    def test_a_prompt_of_one_token_does_not_inherit_a_state(self, engine):
        prompts = [words(9), *([word % 6] for word in range(16))]
        assert engine.errors(prompts).max() < TOLERANCE
        with mock.patch.object(delta_rule, "_clear_new_slots"):
            assert not engine.errors(prompts).max() < 100 * TOLERANCE

    def test_drafts_are_verified_at_the_requests_temperature(self, engine):
        """With one word to choose from, sampling is greedy."""

        def answer(**sampling):
            options = SamplingParams(max_tokens=40, detokenize=False, **sampling)
            (output,) = engine.llm.generate({"prompt_token_ids": words(40)}, options)
            return output.outputs[0].token_ids

        greedy = answer(temperature=0)
        assert answer(temperature=1.5, top_k=1) == answer(temperature=1.5, top_p=0.01) == greedy
        assert answer(temperature=2, seed=0) != greedy

    def test_ignoring_what_was_accepted_is_noticed(self, engine):
        with with_arguments("gated_delta_rule_update", num_accepted_tokens=None):
            assert engine.errors(DRAFTED[:3], tokens=30).max() > 100 * TOLERANCE


def assert_survives_preemption(engine):
    preempt = Scheduler._preempt_request
    with mock.patch.object(Scheduler, "_preempt_request", autospec=True) as spy:
        spy.side_effect = preempt
        assert engine.errors([words(20, n) for n in range(6)], tokens=110).max() < TOLERANCE
    assert spy.called


# Not with speculation: for the two together vLLM 0.32 calls a Triton kernel that the CPU lacks.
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


@pytest.mark.skipif(not IS_PINNED, reason="off on CUDA there")
def test_the_cuda_layer_on_cpu_tensors(checkpoint):
    """vLLM's `forward_cuda` is plain torch around the one step that this layer replaces."""
    with running(checkpoint(NEXT)) as engine:
        for layer in delta_rule.find(engine.model, None):
            layer._forward_core = partial(delta_rule._run, layer)
            layer._forward_method = layer.forward_cuda
        assert engine.errors().max() < TOLERANCE
        assert engine.seen == {"decodes beside prefills", "resumed prefill"}


class TestBesideStock:
    @pytest.fixture(scope="class")
    @classmethod
    def stock(cls, checkpoint):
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
            gains = dtype == "float16" or not torch_is_faster_in_bf16()
            assert engine.log[0].endswith("1 attention, 15 Linear layers") == gains
            assert ("prefillkit::_linear" in operators_called(engine)) == gains

    def test_prefix_cache_hits_in_bf16(self, checkpoint, stock):
        """Only in bf16 does a prefill owe the cache a state from its middle, from 0.36 on."""
        options = {"enable_prefix_caching": True, "max_num_batched_tokens": 1024}
        options |= {"max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20}
        model = checkpoint(DENSE, **WIDE, max_position_embeddings=1024)
        with running(model, dtype="bfloat16", **options) as engine:
            assert_fused(engine)
            block = engine.llm.llm_engine.vllm_config.cache_config.block_size

            def errors_after_hits(seed):
                shared = words(2 * block, seed)
                engine.errors([shared + words(70)], tokens=1)
                errors = engine.errors([shared + words(n) for n in (1, 2, 9, 40)])
                assert all(output.num_cached_tokens >= block for output in engine.outputs)
                return rms(errors)

            assert errors_after_hits(1) < 1.5 * stock
            (layer, _) = delta_rule.find(engine.model, None)
            if getattr(layer, "get_cache_checkpoint_alignment", lambda: None)():
                assert "checkpoint" in engine.seen
                forgetting = {"snapshot_offsets": None, "snapshot_indices": None}
                with with_arguments("chunk_gated_delta_rule", **forgetting):
                    assert not errors_after_hits(2) < 3 * stock

    def test_weights_load_into_a_running_engine(self, checkpoint, stock):
        model = checkpoint(DENSE, **WIDE)
        weights = load_file(f"{model.folder}/model.safetensors")
        with running(model, dtype="bfloat16") as engine:
            reload = partial(engine.llm.collective_rpc, "reload_weights")
            loads = [lambda pairs: reload(kwargs={"weights_iterator": pairs})]
            if not torch_is_faster_in_bf16():
                # vLLM's own Linear layers have dropped their weights by now.
                loads += [engine.model.load_weights, *loads]
            for load in loads:
                for part in ("conv1d", "down_proj", "embed_tokens"):
                    load([(key, -each if part in key else each) for key, each in weights.items()])
                    assert rms(engine.errors(PROMPTS[:2])) > 10 * stock, part
                load(list(weights.items()))
                assert rms(engine.errors(PROMPTS[:2])) < 1.5 * stock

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
    ("name", "trouble", "line"),
    [
        ("Qwen3ForCausalLM", nullcontext(), "nothing, because it was not tested with Qwen3For"),
        (
            DENSE,
            mock.patch.object(ops, "gated_delta_rule_update", side_effect=ValueError("too wide")),
            "left the delta rule part to vLLM, because of ValueError('too wide')",
        ),
        (
            DENSE,
            mock.patch.object(policy, "obstacle", side_effect=OSError("no library")),
            "changes nothing, because of OSError('no library')",
        ),
        (
            DENSE,
            mock.patch.dict(
                "vllm.model_executor.custom_op.op_registry_oot",
                QwenGatedDeltaNetAttention=OtherPlugin,
            ),
            f"{__name__} has replaced the layer",
        ),
    ],
    ids=["model", "kernels", "installation", "plugin"],
)
def test_an_engine_that_it_cannot_take_still_serves(checkpoint, name, trouble, line):
    with trouble, running(checkpoint(name, **WIDE), dtype="bfloat16") as engine:
        assert len(engine.log) == 1 and line in engine.log[0]
        assert not [each for each in operators_called(engine) if "conv1d" in each]
