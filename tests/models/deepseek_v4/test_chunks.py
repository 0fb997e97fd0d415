"""A patched DeepSeek-V4 cuts a long prompt into chunks, and nobody can tell."""

import pytest
import torch
from transformers import DynamicCache

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit import patch
from prefillkit.models.deepseek_v4 import chunks
from tests.distributed.deepseek import DYNAMIC_ROPE, SLIDING, VOCABULARY, build, cache_state, stock
from tests.distributed.serving import REQUESTS, assert_same, left_padding, serve, tokens
from tests.models.deepseek_v4.test_layers import patched, sparse_calls
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients

IDS = tokens(2, 21)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_STREAM_BYTES", 0)
    monkeypatch.setattr(chunks, "_LEAST_COLUMNS", 10)


@pytest.mark.parametrize("name", ["chunks", "padded prefix", "static cache"])
def test_logits_caches_and_decode(name):
    assert_same(*(serve(model, REQUESTS[name], cache_state) for model in (patched(), stock())))


_CUT = {
    "no cache": {"use_cache": False},
    "own positions": {"position_ids": torch.arange(5, 47, 2)[None]},
    "a chunk of padding": {"attention_mask": left_padding([21, 6])},
    "loss": {"labels": IDS},
}
_WHOLE = {"hidden states": {"output_hidden_states": True}, "router": {"output_router_logits": True}}


@pytest.mark.parametrize("name", _CUT | _WHOLE)
def test_arguments(name):
    models = patch(build()), stock()
    with sparse_calls() as calls:
        actual, wanted = (dict(model(IDS, **(_CUT | _WHOLE)[name])) for model in models)
    assert type(actual.pop("cache", None)) is type(wanted.pop("cache", None))
    assert_same(actual, wanted)
    assert len(calls) == (9 if name in _CUT else 3)


def test_a_tuple_from_embeddings():
    options, embeddings = {"mlp_layer_types": ["moe"] * 3}, torch.randn(2, 21, 48)
    call = {"inputs_embeds": embeddings, "return_dict": False, "use_cache": False}
    assert_same(*(model.model(**call) for model in (patch(build(**options)), build(**options))))


def test_a_hook_sees_the_whole_prompt():
    model, lengths = patch(build()), []
    model.model.layers[2].mlp.register_forward_hook(lambda _, __, out: lengths.append(out.shape[1]))
    model(IDS)
    assert lengths == [21]


class SteerLastToken(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        output = self.inner(*args, **kwargs)
        output[:, -1] += 5
        return output


def test_an_unknown_module_sees_the_whole_prompt():
    models = patch(build()), build()
    for model in models:
        model.model.layers[1].mlp = SteerLastToken(model.model.layers[1].mlp)
    assert_same(*(model(IDS).logits for model in models))


def test_an_adapter_and_transformers_idle_hooks_do_not_stop_it():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["kv_proj"], init_lora_weights=False)
    model = peft.get_peft_model(patch(build()), config).eval().requires_grad_(False)
    whole = model(IDS, output_hidden_states=True).logits
    with sparse_calls() as calls:
        assert_same(model(IDS).logits, whole)
    assert len(calls) == 9


def test_a_rope_that_follows_the_length_sees_the_whole_prompt():
    assert_same(patch(build(**DYNAMIC_ROPE))(IDS).logits, build(**DYNAMIC_ROPE)(IDS).logits)


def test_gradients_flow_through_the_chunks():
    model, reference = patch(build()).requires_grad_(), build().requires_grad_()
    with sparse_calls() as calls:
        losses = [gradients(each, each(IDS, labels=IDS).loss) for each in (model, reference)]
    assert len(calls) == 9
    assert_same_gradients(*losses)


def test_a_cache_without_a_config():
    options = {"layer_types": [SLIDING] * 3}
    models = patch(build(**options)), build(**options)
    assert_same(*(model(IDS, cache=DynamicCache()).logits for model in models))


def test_a_bad_token_in_a_late_chunk_leaves_the_cache_empty():
    ids, cache = IDS.clone(), DynamicCache(config=stock().config)
    ids[1, -1] = VOCABULARY
    with pytest.raises(IndexError):
        patch(build())(ids, cache=cache)
    assert cache.get_seq_length() == 0


def test_no_tensor_holds_the_streams_of_the_whole_prompt():
    model = patch(build())
    with torch.profiler.profile(profile_memory=True) as profile:
        model(tokens(1, 160), logits_to_keep=1)
    assert (
        max(event.nbytes() for event in profile.profiler.kineto_results.events()) < 160 * 4 * 48 * 4
    )
