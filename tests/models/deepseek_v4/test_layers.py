"""A patched DeepSeek-V4 against the stock one."""

import copy
import functools
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit import FallbackWarning, ops, patch, unpatch
from prefillkit.distributed import generate_speculative
from prefillkit.models import versions
from prefillkit.models.deepseek_v4 import selection
from prefillkit.ops.runtime.library.selection import load_backend
from tests.distributed.deepseek import (
    DYNAMIC_ROPE,
    SLIDING,
    SPARSE,
    build,
    build_draft,
    cache_state,
    kernel_calls,
    lower_row_ties,
    stock,
)
from tests.distributed.serving import REQUESTS, Request, assert_same, left_padding, serve, tokens

IDS = tokens(2, 21)
pytestmark = pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")


@functools.cache
def patched(**overrides):
    return patch(build(**overrides))


@contextmanager
def sparse_calls():
    with mock.patch.object(ops, "sparse_attention", wraps=ops.sparse_attention) as spy:
        yield spy.call_args_list


@pytest.mark.parametrize("has_kernels", [True, False], ids=["kernels", "plain torch"])
@pytest.mark.parametrize("name", ["one token", "chunks", "padded prefix", "static cache"])
def test_logits_caches_and_decode(name, has_kernels, monkeypatch):
    monkeypatch.setattr(selection, "_TILE_TOKENS", 26)
    monkeypatch.setattr(selection, "_PLAIN_PRODUCTS", 2000)
    monkeypatch.setattr(selection, "has_kernel", lambda *_: has_kernels)
    request = Request(REQUESTS[name].chunks, REQUESTS[name].static, decode_steps=5)
    with sparse_calls() as calls:
        actual = serve(patched(), request, cache_state)
    assert len(calls) >= 18 if has_kernels else not calls
    assert_same(actual, serve(stock(), request, cache_state))


@pytest.mark.parametrize("has_kernels", [True, False], ids=["kernels", "plain torch"])
def test_index_ties_go_to_the_lower_row(has_kernels, monkeypatch):
    monkeypatch.setattr(selection, "has_kernel", lambda *_: has_kernels)
    ids = tokens(2, 200)
    logits = patched(index_n_heads=1)(ids).logits
    assert (logits - stock(index_n_heads=1)(ids).logits).abs().max() > 0.01, "there are no ties"
    with lower_row_ties():
        assert_same(logits, stock(index_n_heads=1)(ids).logits)


def test_no_tensor_grows_with_the_square_of_the_prompt(monkeypatch):
    # So that every workspace counts, and not only those too large to keep.
    monkeypatch.setattr(load_backend("cpu"), "_kept", None)

    def largest(model, length):
        with torch.profiler.profile(profile_memory=True) as profile:
            model(tokens(1, length), logits_to_keep=1)
        return max(event.nbytes() for event in profile.profiler.kineto_results.events())

    assert largest(patched(), 2048) <= 4 * largest(patched(), 512)
    assert largest(stock(), 512) > 4 * largest(stock(), 128)


_SPARSE = {
    "no cache": {"use_cache": False},
    "own positions": {"position_ids": torch.arange(5, 47, 2)[None]},
    "right padding": {"attention_mask": left_padding([21, 6]).flip(1)},
    "hidden states and loss": {"output_hidden_states": True, "labels": IDS},
}
_STOCK = {
    "attentions": {"output_attentions": True},
    "not causal": {"is_causal": False, "attention_mask": left_padding([21, 6])},
}


@pytest.mark.parametrize("name", _SPARSE | _STOCK)
def test_arguments(name):
    with sparse_calls() as calls:
        actual, wanted = (dict(m(IDS, **(_SPARSE | _STOCK)[name])) for m in (patched(), stock()))
    assert type(actual.pop("cache", None)) is type(wanted.pop("cache", None))
    assert_same(actual, wanted)
    assert len(calls) == (3 if name in _SPARSE else 0)


def test_a_4d_mask_and_an_unknown_argument_run_the_stock_code():
    options, mask = (
        {"num_hidden_layers": 3, "layer_types": [SLIDING] * 3},
        torch.randn(2, 1, 21, 21),
    )
    assert_same(patch(build(**options))(IDS, mask).logits, build(**options)(IDS, mask).logits)
    with sparse_calls() as calls, pytest.warns(FallbackWarning, match="argument novelty"):
        patched()(IDS, novelty=1)
    assert not calls


def test_gradients_are_stocks():
    gradients = []
    for model in (patch(build()), build()):
        weight = model.model.layers[1].self_attn.kv_proj.weight.requires_grad_()
        cache, mask = DynamicCache(config=model.config), left_padding([42, 30])
        with torch.no_grad():
            model(IDS, mask[:, :21], cache=cache)
        model(IDS, mask, cache=cache, labels=IDS).loss.backward()
        gradients.append(weight.grad)
    assert gradients[0].any()
    assert_same(*gradients)


@pytest.mark.parametrize("where", ["q_b_proj", "compressor.indexer.scorer"])
def test_a_hook_within_attention_takes_effect(where, monkeypatch):
    monkeypatch.setattr(selection, "_TILE_TOKENS", 8)
    models = patch(build()), build()
    for model in models:
        module = model.model.layers[1].self_attn.get_submodule(where)
        module.register_forward_hook(lambda module, args, output: output.flip(1))
    assert_same(*(model(IDS).logits for model in models))


@pytest.mark.parametrize("how", ["hook", "forward"])
@pytest.mark.parametrize(
    "where",
    [
        *("layers.1.attn_hc.input_norm", "layers.1.ffn_hc", "layers.1.input_layernorm"),
        *("layers.1.self_attn.q_a_norm", "layers.1.self_attn.compressor.kv_norm"),
        *("layers.1.self_attn.q_b_norm", "layers.1.self_attn.kv_norm", "hc_head.input_norm"),
    ],
)
def test_a_change_to_a_fused_module_takes_effect(where, how):
    def changed(output):
        return output.flip(-1) if torch.is_tensor(output) else tuple(map(changed, output))

    models = patch(build()), build()
    for model in models:
        module = model.model.get_submodule(where)
        if how == "hook":
            module.register_forward_hook(lambda module, args, output: changed(output))
        else:
            module.forward = lambda x, forward=module.forward: changed(forward(x))
    assert_same(*(model(IDS).logits for model in models))
    assert (models[0](IDS).logits - stock()(IDS).logits).abs().max() > 0.01


@pytest.mark.parametrize("window", [3, 16])
def test_a_window_that_is_set_in_the_config(window):
    models = patch(build(), strict=True), build()
    for model in models:
        model.config.sliding_window = window
    assert_same(*(serve(model, REQUESTS["chunks"], cache_state) for model in models))
    assert (models[0](IDS).logits - stock()(IDS).logits).abs().max() > 0.01


def test_a_rope_that_follows_the_length():
    models = patch(build(**DYNAMIC_ROPE), strict=True), build(**DYNAMIC_ROPE)
    assert_same(*(serve(m, Request(((20,),), decode_steps=30), cache_state) for m in models))


def test_a_hook_on_attention_gets_its_weights():
    seen = []
    for model in (patch(build()), build()):
        model.model.layers[1].self_attn.register_forward_hook(lambda *a: seen.append(a[2][1]))
        with sparse_calls() as calls:
            model(IDS)
        seen.append(len(calls))
    assert_same(seen[0], seen[2])
    assert seen[1] == 2


def test_a_hook_may_return_what_broadcasts():
    models = patch(build()), build()
    for model in models:
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out.mean(1, True))
    assert_same(*(model(IDS).logits for model in models))


def test_prefill_and_decode_run_the_fused_kernels():
    cache, names = (
        DynamicCache(config=stock().config),
        ("hyper_collapse", "hyper_expand", "softmax_pool"),
    )
    for ids in (IDS, IDS[:, :1]):
        calls = kernel_calls(lambda ids=ids: patched()(ids, cache=cache))
        assert [calls[name] for name in names] == [7, 6, 3]
        assert calls["norm_rope"] == 13
        assert calls["routed_experts"] == 3 or calls["aten::index_add_"] >= 6


def test_at_flashs_indexer_only_near_ties_differ(monkeypatch):
    """Stock must all but agree with each choice, and given that choice, with the logits."""
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

    options = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "head_dim": 256}
    options |= {"num_hidden_layers": 1, "layer_types": [SPARSE], "mlp_layer_types": ["moe"]}
    models, choices = (patch(build(**options)), build(**options)), []

    def record(*arguments, index_topk=ops.index_topk):
        choices.append(index_topk(*arguments))
        return choices[-1]

    def follow(scores, budget):
        chosen, margin = choices.pop()[None].long(), 1e-5 * scores.nan_to_num(neginf=0).abs().max()
        taken = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, chosen, True)
        assert (taken.sum(2) == budget).all()
        least = scores.masked_fill(~taken, torch.inf).amin(2)
        assert (scores.masked_fill(taken, -torch.inf).amax(2) <= least + margin).all()
        return chosen

    ids, cache = tokens(1, 2800), DynamicCache(config=models[0].config)
    models[0](ids[:, :2600], cache=cache)
    monkeypatch.setattr(ops, "index_topk", record)
    monkeypatch.setattr(modeling, "select_topk_indices", follow)
    assert_same(*(model(ids[:, 2600:], cache=copy.deepcopy(cache)).logits for model in models))
    assert not choices


def test_another_librarys_forward_is_kept():
    model = build()
    attention = model.model.layers[1].self_attn
    attention.forward = functools.partial(type(attention).forward, attention)
    with pytest.warns(UserWarning, match=r"unfused.*layers\.1\.self_attn"):
        patch(model)
    assert_same(model(IDS).logits, stock()(IDS).logits)


def test_copies_stay_patched_and_unpatch_undoes_it():
    for twin in (copy.deepcopy(patched()), pickle.loads(pickle.dumps(patch(build())))):
        with sparse_calls() as calls:
            assert_same(twin(IDS).logits, stock()(IDS).logits)
            assert unpatch(twin)(IDS).logits.equal(stock()(IDS).logits)
        assert len(calls) == 3


def test_bf16_is_as_near_to_fp32_as_stock_is():
    def error(model):
        return (model(tokens(8, 96)).logits - stock()(tokens(8, 96)).logits).norm(dim=-1).median()

    assert error(patched(dtype=torch.bfloat16)) <= 1.1 * error(stock(torch.bfloat16))


@pytest.mark.parametrize("patch_first", [True, False])
def test_with_a_draft(patch_first):
    model = patch(build()) if patch_first else build()
    draft = build_draft(model)
    model = model if patch_first else patch(model)
    options = {"attention_mask": left_padding([21, 6]), "max_new_tokens": 6}
    actual = generate_speculative(model, draft, IDS, num_draft_tokens=2, **options)
    assert actual.equal(stock().generate(IDS, **options))
    inputs = IDS, torch.randn(2, 21, 4, 48), options["attention_mask"]
    with sparse_calls() as calls:
        assert_same(draft(*inputs).logits, build_draft(stock())(*inputs).logits)
    assert len(calls) == 1


def test_other_releases(monkeypatch):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

    patched()  # so that our modules hold the honest function
    model, honest = build(), modeling.apply_rotary_pos_emb
    monkeypatch.setattr(versions, "_installed", lambda: "5.25.1")
    with pytest.raises(RuntimeError, match=r"expected 5\.26 or later"):
        patch(model)
    monkeypatch.setattr(versions, "_installed", lambda: "6.0.0")
    with (
        mock.patch.object(
            modeling, "apply_rotary_pos_emb", lambda x, c, s, **kw: honest(x, c, -s, **kw)
        ),
        pytest.raises(RuntimeError, match="DeepSeek-V4 attention does not match"),
    ):
        patch(model)
    assert not any("forward" in vars(module) for module in model.modules())
    patch(model)
