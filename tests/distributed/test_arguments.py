"""Each argument of a prefill is honoured, goes to the stock code, or is refused by name."""

import inspect
import warnings

import pytest
import torch

from prefillkit import FallbackError, FallbackWarning, patch
from prefillkit.distributed import parallelize
from prefillkit.models.patching.arguments import unknown_arguments
from tests.distributed.families import each_family, family
from tests.distributed.serving import assert_same, left_padding, only_split, tokens
from tests.distributed.world import mesh
from tests.models.generate_options import fast_options

RESTARTING = torch.tensor([[0, 1, 2, 0, 1, 2]])
JUMPING = torch.tensor([[0, 1, 2, 7, 8, 9]])
PADDING = torch.tensor([[0, 1, 1, 1, 1, 1]])
BOUNDS = torch.tensor([0, 3, 6])

PACKED = [
    {"position_ids": RESTARTING},
    {"position_ids": RESTARTING, "use_cache": False},
    {"attention_mask": torch.arange(6)[None] // 3 + 1},
    {"seq_idx": torch.arange(6)[None] // 3},
    {"cu_seq_lens_q": BOUNDS},
    {"cu_seq_lens_k": BOUNDS},
]
WHOLE = {
    "is_causal=False": {"is_causal": False, "attention_mask": PADDING},
    "the argument of_tomorrow": {"of_tomorrow": 1},
}
SPLIT = [
    {"position_ids": JUMPING},
    {"position_ids": RESTARTING, "attention_mask": torch.ones(1, 6), "use_cache": False},
    {"cu_seq_lens_q": BOUNDS[::2], "max_length_q": 6},
    {"is_causal": True, "seq_idx": None, "of_tomorrow": None},
    {"labels": tokens(1, 6), "num_items_in_batch": 3, "token_type_ids": torch.zeros(1, 6)},
]


def packed(name):
    model, ids = family(name).parallel(), tokens(1, 6)
    expected = family(name).stock()(ids.view(2, 3)).logits.view(1, 6, -1)
    # In a multimodal model's positions, only the first of four rows counts plain tokens.
    four_rows = {"position_ids": torch.cat([RESTARTING, torch.arange(6).expand(3, 6)])[:, None]}
    jumping = {"position_ids": JUMPING, "use_cache": False}
    for options in [*PACKED, *([four_rows, jumping] if name == "qwen" else [])]:
        with only_split():
            assert_same(model(ids, **options).logits, expected)


@each_family
def test_any_marker_of_packed_sequences_is_enough(world, name):
    world(2).run(packed, name)


def refused(name):
    model = family(name).parallel()
    with pytest.raises(ValueError, match=r"position_ids has shape \(1, 5\), expected 6"):
        model(tokens(1, 6), position_ids=torch.arange(5)[None])
    with pytest.raises(TypeError, match="multiple values"):
        model(tokens(1, 6), input_ids=tokens(1, 6))
    with pytest.raises(ValueError, match="'paged' is not supported"):
        model.generate(tokens(1, 6), cache_implementation="paged")


@each_family
def test_refused_arguments(world, name):
    world(2).run(refused, name)


def as_stock(name):
    model, stock, ids = (
        parallelize(family(name).build(), mesh()),
        family(name).stock(),
        tokens(1, 6),
    )
    for cause, options in WHOLE.items():
        with pytest.warns(UserWarning, match=f"{cause} is not split"):
            assert_same(model(ids, **options).logits, stock(ids, **options).logits)
    with only_split():
        for options in SPLIT:
            plain = {name: value for name, value in options.items() if name[-2:] != "_q"}
            actual, expected = model(ids, **options), stock(ids, **plain)
            assert_same((actual.logits, actual.loss), (expected.logits, expected.loss))

    model, stock = parallelize(family(name).build(), mesh()), family(name).build()
    model.config.is_causal = stock.config.is_causal = False
    with pytest.warns(UserWarning, match="is_causal=False is not split"):
        assert_same(model(ids, PADDING).logits, stock(ids, PADDING).logits)


@each_family
def test_other_arguments_give_what_the_stock_model_does(world, name):
    world(2).run(as_stock, name)


@each_family
def test_the_list_covers_the_stock_decoders_arguments(name):
    known = inspect.signature(family(name).stock().model.forward).parameters
    assert unknown_arguments(dict.fromkeys(known, 1)) == "kwargs"


def with_generates_options(name):
    model, ids = parallelize(family(name).build(), mesh()), tokens(2, 12, vocabulary=60) + 1
    with only_split():
        for options in fast_options(model, rolls_back=False):
            model.generate(ids, **{"max_new_tokens": 2} | options)
    with pytest.raises(ValueError, match="ends in padding"):
        model.generate(ids, attention_mask=left_padding([12, 5]).flip(1), max_new_tokens=1)


@each_family
def test_generates_options_keep_the_split(world, name):
    world(2).run(with_generates_options, name)


def told_once_or_strictly(name):
    model, ids = parallelize(family(name).build(), mesh()), tokens(1, 6)
    with pytest.warns(FallbackWarning) as seen:
        for _ in range(2):
            model(ids, of_tomorrow=1)
    assert len(seen) == 1
    with pytest.raises(FallbackError, match="is not split"):
        patch(model, strict=True)(ids, of_tomorrow=1)
    assert_same(model(ids).logits, family(name).stock()(ids).logits)


@each_family
def test_an_unsplit_prefill_warns_once_or_raises(world, name):
    world(2).run(told_once_or_strictly, name)


def following_settings(name):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    rope = {"rope_parameters": rope, "max_position_embeddings": 16}
    options = getattr(family(name), "DYNAMIC_ROPE", rope)
    model, stock, ids = family(name).build(**options), family(name).build(**options), tokens(1, 40)
    with pytest.warns(FallbackWarning, match="depend on the length is not split"):
        assert_same(parallelize(model, mesh())(ids).logits, stock(ids).logits)

    # With TP, each attention layer has a copy of the config.
    models, seen = (parallelize(family(name).build(), mesh(cp=1)), family(name).build()), []
    for model in models:
        model.config.sliding_window = 3
    with only_split():
        assert_same(*(model(ids).logits for model in models))
    for model in (parallelize(family(name).build(), mesh()), family(name).build()):
        model.set_attn_implementation("eager")
        model.model.layers[1].self_attn.register_forward_hook(lambda *a: seen.append(a[2][1]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            model(ids)
    assert_same(*seen)


@each_family
def test_settings_and_hooks_are_followed(world, name):
    world(2).run(following_settings, name)
