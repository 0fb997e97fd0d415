"""`patch` on a release of transformers that is newer than the tested ones."""

import pkgutil

import pytest
import torch
import transformers

import prefillkit
from prefillkit.models import versions
from tests.models.qwen3_5.tiny import (
    FAMILIES,
    assert_runs,
    build,
    ids,
    logits,
)
from tests.models.qwen3_5.tiny import no_grad as no_grad

QWEN, CACHES = "transformers.models.qwen3_5.modeling_qwen3_5", "transformers.cache_utils"


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST_TESTED", "5.0")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unchanged_layer_is_accepted(family):
    model = build(family)
    expected, seed = logits(model, ids(1, 20)), torch.get_rng_state()
    with torch.enable_grad():
        prefillkit.patch(model)
    assert torch.equal(torch.get_rng_state(), seed)
    assert_runs(model, expected)
    mixer = build(family).bfloat16().model.layers[0].linear_attn
    assert "forward" in vars(prefillkit.patch(mixer))


def test_the_models_own_weights_are_not_needed():
    with torch.device("meta"):
        model = prefillkit.patch(transformers.Qwen3_5ForCausalLM(build().config))
    assert "forward" in vars(model.model.layers[0].linear_attn)


def forget_the_state(original):
    return lambda *args, **kwargs: original(*args, **kwargs | {"initial_state": None})


def add_a_counter(original):
    def update(layer, columns, *args, **kwargs):
        layer.seen = getattr(layer, "seen", 0) + columns.shape[-1]
        return original(layer, columns, *args, **kwargs)

    return update


@pytest.mark.parametrize(
    ("target", "change", "subject"),
    [
        (f"{QWEN}.l2norm", lambda f: lambda x, **options: 1.01 * f(x, **options), "GatedDeltaNet"),
        (f"{QWEN}.apply_mask_to_padding_states", lambda _: lambda x, mask: x, "GatedDeltaNet"),
        (f"{QWEN}.torch_recurrent_gated_delta_rule", forget_the_state, "GatedDeltaNet"),
        (f"{QWEN}.torch_chunk_gated_delta_rule", forget_the_state, "GatedDeltaNet"),
        (f"{CACHES}.LinearAttentionLayer.update_conv_state", add_a_counter, "GatedDeltaNet"),
        (f"{QWEN}.Qwen3_5RMSNorm._norm", lambda _: lambda self, x: x, "RMSNorm"),
        (f"{QWEN}.rotate_half", lambda f: lambda x: -f(x), "Attention"),
    ],
)
def test_a_changed_layer_is_refused(target, change, subject, monkeypatch):
    model = build()
    monkeypatch.setattr(target, change(pkgutil.resolve_name(target)))
    with pytest.raises(RuntimeError, match=f"newer than the tested .* Qwen3_5{subject} does not"):
        prefillkit.patch(model)
    assert not any("forward" in vars(module) for module in model.modules())
