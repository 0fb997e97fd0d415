"""Each argument of a prefill is honoured, goes to the stock code, or is refused by name."""

import inspect

import pytest
import torch
from transformers.utils import TransformersKwargs

from prefillkit.distributed import parallelize
from prefillkit.models.caches import CACHE_KEYWORD
from tests.distributed.families import each_family, family
from tests.distributed.serving import assert_same, only_split, tokens
from tests.distributed.world import mesh

RESTARTING = torch.tensor([[0, 1, 2, 0, 1, 2]])
JUMPING = torch.tensor([[0, 1, 2, 7, 8, 9]])
PADDING = torch.tensor([[0, 1, 1, 1, 1, 1]])
BOUNDS = torch.tensor([0, 3, 6])

REFUSED = [
    ("position_ids", {"position_ids": RESTARTING}),
    ("position_ids", {"position_ids": RESTARTING, "use_cache": False}),
    ("seq_idx", {"seq_idx": torch.arange(6)[None] // 3}),
    ("cu_seq_lens_q", {"cu_seq_lens_q": BOUNDS}),
    ("cu_seq_lens_k", {"cu_seq_lens_k": BOUNDS}),
]
WHOLE = {
    "position_ids that jump": {"position_ids": JUMPING, "use_cache": False},
    "is_causal=False": {"is_causal": False, "attention_mask": PADDING},
    "the argument max_length_q": {"max_length_q": 6},
    "the argument of_tomorrow": {"of_tomorrow": 1},
}
SPLIT = [
    {"position_ids": JUMPING},
    {"position_ids": RESTARTING, "attention_mask": torch.ones(1, 6), "use_cache": False},
    {"is_causal": True, "seq_idx": None, "of_tomorrow": None},
    {"labels": tokens(1, 6), "num_items_in_batch": 3, "token_type_ids": torch.zeros(1, 6)},
]


def refused(name):
    # In a multimodal model's positions, only the first of four rows counts plain tokens.
    four_rows = {"position_ids": torch.cat([RESTARTING, torch.arange(6).expand(3, 6)])[:, None]}
    model = family(name).parallel()
    for argument, options in [*REFUSED, ("position_ids", four_rows)]:
        with pytest.raises(ValueError, match=f"{argument} .* as for packed sequences"):
            model(tokens(1, 6), **options)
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
    model, stock, ids = family(name).parallel(), family(name).stock(), tokens(1, 6)
    for cause, options in WHOLE.items():
        with pytest.warns(UserWarning, match=f"{cause} is not split"):
            assert_same(model(ids, **options).logits, stock(ids, **options).logits)
    with only_split():
        for options in SPLIT:
            actual, expected = model(ids, **options), stock(ids, **options)
            assert_same((actual.logits, actual.loss), (expected.logits, expected.loss))

    model, stock = parallelize(family(name).build(), mesh()), family(name).build()
    model.config.is_causal = stock.config.is_causal = False
    with pytest.warns(UserWarning, match="is_causal=False is not split"):
        assert_same(model(ids, PADDING).logits, stock(ids, PADDING).logits)


@each_family
def test_other_arguments_give_what_the_stock_model_does(world, name):
    world(2).run(as_stock, name)


def undeclared(name):
    parallelism, decoder = family(name).parallel()._parallelism, family(name).stock().model
    arguments = parallelism.family.arguments
    known = {*inspect.signature(decoder.forward).parameters, *TransformersKwargs.__annotations__}
    known = {CACHE_KEYWORD if name == "past_key_values" else name for name in known}
    return known - {*arguments.honoured, *arguments.inert, *arguments.refused, "kwargs"}


@each_family
def test_the_list_covers_the_stock_decoders_arguments(world, name):
    assert world(2).run(undeclared, name)[0] == {"max_length_q", "max_length_k"}
