"""`--quantization prefillkit_int8`, held to `prefillkit.quantize` on the same checkpoint."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import prefillkit
from tests.vllm.engines import PROMPTS, WIDE, running
from tests.vllm.test_engine import DENSE, DRAFTED, MTP, NEXT, assert_fused, rms


def int8(checkpoint, **options):
    return running(checkpoint, quantization="prefillkit_int8", **options)


def rounding_error(checkpoint):
    """What `quantize` costs this model, in the log-probabilities that the engines are held to."""
    rounded = copy.deepcopy(checkpoint.model)
    prefillkit.quantize(rounded)
    prompt = torch.tensor([max(PROMPTS, key=len)])
    exact, ours = (model(prompt).logits.log_softmax(-1) for model in (checkpoint.model, rounded))
    return rms(ours - exact)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (DENSE, {"dtype": "bfloat16", "speculative_config": dict(MTP)}),
        (NEXT, {}),
        ("Qwen3_5MoeForConditionalGeneration", {"language_model_only": True}),
    ],
)
def test_it_is_as_accurate_as_quantize(checkpoint, name, options):
    model = checkpoint(name, **WIDE)
    with int8(model, **options) as engine:
        assert_fused(engine)
        assert rms(engine.errors(DRAFTED)) < 1.5 * rounding_error(model)
        weights = {key: each for key, each in engine.model.named_parameters() if each.dim() > 1}
        floats = {key.split(".")[-2] for key in weights if not key.endswith(("codes", "scales"))}
        assert floats <= {
            *("embed_tokens", "lm_head", "conv1d", "in_proj_ba", "gate", "shared_expert_gate")
        }


def test_with_tp_2(checkpoint):
    model = checkpoint(NEXT, **WIDE)
    with int8(model, tensor_parallel_size=2) as engine:
        assert rms(engine.errors()) < 1.5 * rounding_error(model)


def test_new_weights_are_rounded_or_refused(checkpoint):
    model = checkpoint(DENSE, **WIDE)
    weights = load_file(f"{model.folder}/model.safetensors")
    with int8(model, dtype="float16") as engine:
        before = engine.errors(PROMPTS[:2])
        with pytest.raises((ValueError, AttributeError, KeyError)):
            engine.model.load_weights(weights.items())
        for scale in (0.5, 1):
            scaled = [(name, scale * weight) for name, weight in weights.items()]
            engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": scaled})
            assert torch.equal(engine.errors(PROMPTS[:2]), before) == (scale == 1)
