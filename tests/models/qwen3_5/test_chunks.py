"""A patched model cuts a long prompt into chunks, and nobody can tell."""

import copy

import pytest
import torch
import transformers

import prefillkit
from prefillkit.models.caches import CACHE_KEYWORD
from prefillkit.models.qwen3_5 import chunks
from tests.models.patching.test_packing import with_images
from tests.models.patching.test_padding import MASK, without_padding
from tests.models.qwen3_5.tiny import FAMILIES, assert_same_gradients, gradients, logits
from tests.models.qwen3_5.tiny import no_grad as no_grad
from tests.models.tiny import (
    assert_close,
    build,
    fused_calls,
    ids,
    largest_allocation,
    patched,
    seeing,
    stock,
)

TOKENS = ids(2, 43)
PADDING = torch.arange(43) >= torch.tensor([[0], [17]])


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    for name, value in {"_TOKENS": 1, "_TOKENS_AN_EXPERT": 1, "_LEAST_COLUMNS": 7}.items():
        monkeypatch.setattr(chunks, name, value)
    monkeypatch.setattr(chunks, "_MULTIPLE", 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_prompt_more_of_it_and_a_step(family):
    def session(model):
        cache = transformers.DynamicCache(config=model.config)
        parts = [
            logits(model, TOKENS[:, start:end], cache, attention_mask=PADDING[:, :end])
            for start, end in ((0, 23), (23, 42), (42, 43))
        ]
        return torch.cat(parts, 1)[PADDING]

    assert_close(session(patched(family)), session(stock(family)))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"use_cache": False}, 7),
        ({"position_ids": torch.arange(5, 91, 2)[None]}, 7),
        ({"labels": TOKENS}, 7),
        ({"logits_to_keep": 9}, 7),
        ({"logits_to_keep": torch.tensor([0, 40])}, 7),
        ({"output_hidden_states": True}, 1),
        ({"is_causal": False}, 1),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_arguments(options, count):
    model, wanted = patched(), dict(stock()(TOKENS, **options))
    actual = dict(model(TOKENS, **options))
    assert type(actual.pop(CACHE_KEYWORD, None)) is type(wanted.pop(CACHE_KEYWORD, None))
    assert_close(actual, wanted)
    assert fused_calls(lambda: model(TOKENS, **options)) == 2 * count


def test_padding_between_tokens():
    actual = logits(patched(), ids(*MASK.shape), attention_mask=MASK)[MASK == 1]
    assert_close(actual, without_padding(stock(), ids(*MASK.shape), MASK))


def test_an_image_across_chunks():
    inputs, model = with_images(25, 1, (2, 4, 6), (19, 6, 4)), seeing()
    fused = prefillkit.patch(copy.deepcopy(model))
    assert_close(*(each(**inputs, logits_to_keep=3).logits for each in (fused, model)))


def test_a_repeated_layer_gets_no_cache_to_share_with_itself():
    models = patched(), build()
    for model in models:
        model.model.layers[2] = model.model.layers[0]
    assert_close(*(logits(model, TOKENS, use_cache=False) for model in models))


def test_a_hook_on_the_decoder_sees_every_row():
    model, lengths = patched(), []
    model.model.register_forward_hook(lambda _, __, output: lengths.append(output[0].shape[1]))
    model(TOKENS, logits_to_keep=1)
    assert lengths == [43]


@torch.enable_grad()
def test_gradients_flow_through_the_chunks():
    assert_same_gradients(
        *(gradients(m, m(TOKENS, labels=TOKENS).loss) for m in (patched(), build()))
    )


@torch.enable_grad()
def test_autograd_saves_the_keys_once_and_not_for_each_chunk():
    keys = []

    def pack(tensor):
        if tensor.ndim == 4 and tensor.shape[1] > 7 and tensor.shape[2:] == (1, 32):
            keys.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        patched()(TOKENS)
    assert len(keys) == 12 and len({each.data_ptr() for each in keys}) == 2


def test_only_the_cache_grows_with_the_prompt():
    model, keys = patched(), 200 * 32 * 4
    assert largest_allocation(lambda: model(ids(1, 200), logits_to_keep=1)) <= max(
        keys, largest_allocation(lambda: model(ids(1, 7)))
    )
