"""The full-attention layers: when the kernel runs, and that the results are the stock model's."""

import copy
import pickle

import pytest
import torch
import transformers

from prefillkit.models import growing
from prefillkit.models.caches import CACHE_KEYWORD
from prefillkit.ops.runtime.library import amx
from tests.models.patching.test_padding import in_calls
from tests.models.qwen3_5.tiny import FAMILIES, assert_same_gradients, gradients, logits, rolls_back
from tests.models.qwen3_5.tiny import no_grad as no_grad
from tests.models.tiny import assert_close, build, ids, largest_allocation, patched, stock

TOKENS = ids(2, 40)
PADDING = torch.arange(40) >= torch.tensor([[0], [9]])
#: Releases that have Qwen4 give its experimental kind the same indexer.
HAS_QWEN4 = hasattr(transformers, "Qwen4ForCausalLM")
needs_qwen4 = pytest.mark.skipif(not HAS_QWEN4, reason="this transformers has no Qwen4")


def operators(call):
    with torch.profiler.profile() as profile:
        call()
    return " ".join({event.name() for event in profile.profiler.kineto_results.events()})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
def test_a_padded_prompt_and_what_follows_it(family, is_static):
    def session(model):
        cache = transformers.StaticCache(model.config, max_cache_len=50) if is_static else None
        return in_calls(model, TOKENS, PADDING, [14, 21, 1, 1, 3], cache)[PADDING]

    model, expected = patched(family), session(stock(family))
    ran = operators(lambda: assert_close(session(model), expected))
    if HAS_QWEN4 or family != "Qwen4Exp":
        assert "_causal_attention" in ran and "_norm_rope" in ran and "scaled_dot" not in ran


def with_a_hook_on_a_norm(model):
    model.model.layers[1].self_attn.k_norm.register_forward_hook(lambda _, __, x: x * 2)


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
@pytest.mark.parametrize(
    ("settings", "change", "options", "is_fused"),
    [
        ({}, with_a_hook_on_a_norm, {"attention_mask": PADDING}, True),
        ({"attention_dropout": 0.5}, torch.nn.Module.train, {}, False),
        ({"head_dim": 24}, None, {"attention_mask": PADDING}, False),
        ({}, torch.nn.Module.double, {}, False),
        ({"attn_implementation": "eager"}, None, {"output_attentions": True}, False),
        ({}, None, {"is_causal": False}, False),
        ({}, lambda m: setattr(m.model.layers[1].self_attn, "is_causal", False), {}, False),
    ],
    ids=["hook", "dropout", "head size", "float64", "weights", "not causal", "both ways"],
)
def test_unusual_layers_and_calls(settings, change, options, is_fused):
    results = []
    for model in (build(**settings), patched(strict=False, **settings)):
        if change:
            change(model)
        torch.manual_seed(0)
        results.append(dict(model(TOKENS, use_cache=False, **options)))
    assert_close(*results)
    assert ("_causal_attention" in operators(lambda: model(TOKENS, **options))) == is_fused


def test_torch_keeps_a_prefill_where_it_has_tiles_and_we_do_not(monkeypatch):
    monkeypatch.setattr(amx, "_TORCH_USES_TILES", True)
    monkeypatch.setattr(amx, "_KERNELS_USE_TILES", False)
    model = patched().bfloat16()
    assert "_causal_attention" not in operators(lambda: model(TOKENS))
    assert "_causal_attention" in operators(lambda: model(TOKENS[:, :1]))


@needs_qwen4
@torch.enable_grad()
def test_qwen4s_gradients_and_a_hook_on_its_indexer():
    model, chosen = patched("Qwen4"), []
    expected = gradients(build("Qwen4"))
    assert_same_gradients(gradients(model), expected)
    indexer = model.model.layers[1].self_attn.indexer
    indexer.register_forward_hook(lambda _, __, columns: chosen.append(columns))
    assert_same_gradients(gradients(model), expected)
    assert len(chosen) == 1


@needs_qwen4
def test_qwen4_goes_on_without_autocast_from_a_cache_made_with_it():
    with torch.autocast("cpu", torch.bfloat16):
        cache = getattr((model := patched("Qwen4"))(TOKENS[:, :30]), CACHE_KEYWORD)
    assert logits(model, TOKENS[:, 30:], cache).isfinite().all()


@needs_qwen4
def test_qwen4_holds_no_score_of_each_query_and_block():
    model = patched("Qwen4", indexer_n_heads=2).train()
    assert largest_allocation(lambda: model(ids(1, 4000))) < 4000 * 1000


class TestGrowingCache:
    @pytest.fixture(autouse=True)
    def from_the_start(self, monkeypatch):
        monkeypatch.setattr(growing, "_LEAST_TO_GROW", 1)

    def begun(self, model, length=33):
        cache = getattr(model(TOKENS[:, : length - 1]), CACHE_KEYWORD)
        logits(model, TOKENS[:, length - 1 : length], cache)
        return cache

    def test_a_step_moves_no_keys_until_the_room_is_full(self):
        cache, places = self.begun(model := patched()), set()
        for end in range(34, 41):
            actual = logits(model, TOKENS[:, end - 1 : end], cache)
            places.add(cache.layers[1].keys.data_ptr())
        assert len(places) == 2
        assert_close(actual, logits(stock(), TOKENS)[:, -1:])

    @pytest.mark.parametrize("fork", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c)), None])
    def test_copies_go_their_own_ways(self, fork):
        cache = self.begun(model := patched())
        other = (fork or copy.deepcopy)(cache)
        if fork is None:
            other.layers[1] = copy.copy(cache.layers[1])
        for each, column in ((cache, 33), (other, 39)):
            logits(model, TOKENS[:, column, None], each)
        assert_close(logits(model, TOKENS[:, 34:36], cache), logits(stock(), TOKENS)[:, 34:36])

    @rolls_back
    def test_keys_that_were_read_before_a_crop_stay(self):
        cache = self.begun(model := patched())
        cache.activate_past_recording(recurrent_states_to_keep=2)
        logits(model, TOKENS[:, 38:], cache)
        keys = cache.layers[1].keys
        before = keys.clone()
        cache.crop(-2)
        assert_close(logits(model, TOKENS[:, 33:35], cache), logits(stock(), TOKENS)[:, 33:35])
        assert torch.equal(keys, before)

    def test_a_step_with_gradients_between_steps_without(self):
        def found(model):
            cache = self.begun(model)
            with torch.enable_grad():
                value = logits(model, TOKENS[:, 33:35], cache).logsumexp(2).sum()
            logits(model, TOKENS[:, 35:36], cache)
            return torch.autograd.grad(value, model.model.layers[1].self_attn.q_proj.weight)

        kinds = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
        assert_close(found(patched(**kinds)), found(build(**kinds)))
