"""A masked token changes no state, or the call is refused."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from prefillkit.models.caches import CACHE_KEYWORD
from tests.models.patching.test_packing import either_attention as either_attention
from tests.models.patching.test_packing import without_the_kernel
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients, logits, rolls_back
from tests.models.qwen3_5.tiny import no_grad as no_grad
from tests.models.tiny import (
    BOTH,
    FAMILIES,
    assert_close,
    build,
    ids,
    largest_allocation,
    patched,
    stock,
)

#: These keep the last columns in their caches, tokens or not.
COUNT_PADDING = ("LaraMini", "Qwen4Moe", "DeepseekV4")
MASK = torch.tensor([[int(c) for c in row] for row in ("111111111100010111", "001110000000101011")])
CALLS = [7, 5, 1, 1, 4]


def in_calls(model, tokens, mask, calls, cache=None):
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    outputs, end = [], 0
    for part in tokens.split(calls, 1):
        end += part.shape[1]
        outputs.append(logits(model, part, cache, attention_mask=mask[:, :end]))
    return torch.cat(outputs, 1)


def without_padding(model, tokens, mask):
    rows = [row[own][None] for row, own in zip(tokens, mask.bool(), strict=True) if own.any()]
    return torch.cat([logits(model, row)[0] for row in rows])


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_padding_anywhere(family, either_attention):
    model, tokens = patched(family, strict=family not in COUNT_PADDING), ids(*MASK.shape)
    expected = without_padding(stock(family), tokens, MASK)
    assert_close(logits(model, tokens, attention_mask=MASK, use_cache=False)[MASK == 1], expected)
    if family in COUNT_PADDING:
        with pytest.raises(ValueError, match="padding between a sequence's tokens"):
            in_calls(model, tokens, MASK, CALLS)
    else:
        assert_close(in_calls(model, tokens, MASK, CALLS)[MASK == 1], expected)


@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 99), *[st.booleans()] * 2
)
def test_any_mask_in_any_calls(calls, seed, is_static, in_torch):
    tokens, model = ids(3, sum(calls), seed=seed), patched()
    mask = ids(*tokens.shape, seed=seed + 1) % 3 > 0
    mask[0, -1] = True
    cache = transformers.StaticCache(model.config, max_cache_len=40) if is_static else None
    with pytest.MonkeyPatch.context() as context, torch.no_grad():
        if in_torch:
            without_the_kernel(context)
        actual = in_calls(model, tokens, mask, calls, cache)[mask]
        assert_close(actual, without_padding(stock(), tokens, mask))


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_at_either_end_gives_all_of_stocks_logits(family, either_attention):
    columns, tokens = torch.arange(30), ids(4, 30)
    mask = torch.stack([columns >= 13, columns < 4, columns >= 0, (columns > 2) & (columns < 20)])
    actual, expected = (
        logits(m, tokens, attention_mask=mask) for m in (patched(family), stock(family))
    )
    # Under a sigmoid gate, what padding reads from the state reaches its own logits.
    compared = mask if family == "Qwen4Exp" else torch.ones_like(mask)
    assert_close(actual[compared], expected[compared])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 1},
    ],
    ids=str,
)
def test_questions_of_different_lengths_on_one_document(options):
    tokens, mask = ids(2, 20), torch.ones(2, 20, dtype=torch.long)
    mask[1, 11:17] = 0
    options |= {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    actual = patched().generate(tokens, attention_mask=mask, **options).logits
    expected = stock().generate(tokens[1:, mask[1] == 1], **options).logits
    assert_close(torch.stack(actual)[:, 1:], torch.stack(expected))


@pytest.mark.parametrize("family", BOTH)
def test_generate_refuses_to_continue_padding(family):
    mask = torch.arange(9) < torch.tensor([[9], [4]])
    with pytest.raises(ValueError, match="ends in padding"):
        patched(family).generate(ids(2, 9), attention_mask=mask, max_new_tokens=1)


@torch.enable_grad()
def test_gradients_skip_it_too():
    model, reference, tokens = patched(), build(), ids(*MASK.shape)
    actual = in_calls(model, tokens, MASK, CALLS)[MASK == 1].logsumexp(1).sum()
    expected = without_padding(reference, tokens, MASK).logsumexp(1).sum()
    assert_same_gradients(gradients(model, actual), gradients(reference, expected))


@rolls_back
def test_a_cache_rolls_back_as_far_as_the_padding():
    model, tokens = patched(), ids(1, 12)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1]])

    def recorded():
        cache = transformers.DynamicCache(config=model.config)
        cache.activate_past_recording(recurrent_states_to_keep=5)
        in_calls(model, tokens, mask, [5, 7], cache)
        return cache

    (cache := recorded()).crop(-3)
    actual = logits(model, tokens[:, 9:], cache, attention_mask=mask)
    assert_close(actual[0], without_padding(stock(), tokens, mask)[6:])
    with pytest.raises(ValueError, match="cropped back over padding"):
        recorded().crop(-4)


def test_a_mask_of_the_callers_own_shows_its_padding():
    sees = torch.ones(18, 18).tril().bool() & MASK[:, None, None].bool()
    positions, tokens = (MASK.cumsum(1) - 1).clamp_min(0), ids(2, 18)
    output = patched()(tokens, sees, positions)
    assert_close(output.logits[MASK == 1], without_padding(stock(), tokens, MASK))
    assert getattr(output, CACHE_KEYWORD) is not None


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
def test_the_stock_layer_is_never_given_a_gap():
    model, tokens = patched(strict=False).double(), ids(*MASK.shape)
    with pytest.raises(ValueError, match=r"padding between .*float64"):
        in_calls(model, tokens, MASK, CALLS)
    actual = logits(model, tokens, attention_mask=MASK, use_cache=False)[MASK == 1]
    assert_close(actual.float(), without_padding(stock(), tokens, MASK))


@pytest.mark.nightly
def test_it_compiles():
    torch.compiler.reset()
    compiled, tokens = torch.compile(patched(), fullgraph=True, backend="eager"), ids(*MASK.shape)
    expected = without_padding(stock(), tokens, MASK)
    assert_close(in_calls(compiled, tokens, MASK, CALLS)[MASK == 1], expected)


@pytest.mark.parametrize("padded", [0, 1500, 2999])
def test_one_masked_token_makes_no_mask_of_tokens_squared(padded, either_attention):
    model, tokens = patched(), ids(1, 3000)
    mask = (torch.arange(3000) != padded)[None]
    assert largest_allocation(lambda: model(tokens, mask, logits_to_keep=1)) < 3000 * 768 * 4.1


def test_whatever_else_reads_the_mask_gets_its_values(monkeypatch):
    functions, seen = transformers.AttentionInterface._global_mapping, []
    attend = functions["sdpa"]

    def reading(module, q, k, v, mask, **options):
        seen.append(mask.to("cpu")[:, 0].clone())
        return attend(module, q, k, v, mask, **options)

    monkeypatch.setitem(functions, "sdpa", reading)
    for model in (patched(), build()):
        model(ids(2, 18), MASK)
    assert torch.equal(*seen)


def writing_to_the_mask(model):
    def hook(_, __, keywords):
        keywords["attention_mask"][..., 9:12] = False

    model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def with_a_compiled_layer(model):
    model.model.layers[1].compile(backend="eager", fullgraph=True)
    return model


def compiled_with_breaks(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize(
    "change",
    [
        writing_to_the_mask,
        with_a_compiled_layer,
        pytest.param(compiled_with_breaks, marks=pytest.mark.nightly),
    ],
)
def test_a_long_batch_under_a_hook_or_a_compiler(change):
    torch.compiler.reset()
    tokens, mask = ids(2, 300), (torch.arange(300) >= torch.tensor([[0], [7]])).long()
    assert_close(*(change(m)(tokens, mask, use_cache=False).logits for m in (patched(), build())))
