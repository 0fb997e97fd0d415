"""Packed sequences on a parallelized model: each gets the logits that it gets alone."""

import pytest
import torch

from prefillkit import patch
from prefillkit.distributed import parallelize, plan_prefill
from prefillkit.distributed.splitting.splits import choose_split, deal_short
from tests.distributed.cases import nightly
from tests.distributed.families import each_family, family
from tests.distributed.serving import assert_same, only_split, tokens
from tests.distributed.test_qwen3_5 import IMAGE_TOKEN, build
from tests.distributed.world import mesh

#: Long enough for summaries; too short for that; and with ranks that get nothing.
LENGTHS = [(203, 1, 150), (1, 37, 2, 5, 18, 3, 4, 33), (1, 1)]


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def alone(model, ids, lengths):
    return torch.cat([model(each).logits for each in ids.split(list(lengths), 1)], 1)


def rows_seen(model, call):
    seen, norm = [], model.model.norm
    with norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1])):
        return call(), sum(seen)


def compare(name, cp, split):
    model, stock = family(name).parallel(cp=cp, split=split), family(name).stock()
    for lengths in LENGTHS:
        ids, positions = tokens(1, sum(lengths)), positions_of(lengths)
        with only_split():
            outputs, rows = rows_seen(model, lambda: model(ids, position_ids=positions))  # noqa: B023
        assert_same(outputs.logits, alone(stock, ids, lengths))
        assert list(outputs) == ["logits"]
        if split == "auto":
            assert rows <= 1.05 * sum(lengths) / cp + len(lengths)
        else:
            place = mesh(cp=cp)["cp"].get_local_rank()
            plan = plan_prefill(lengths, [0] * len(lengths), cp, place, split)
            assert rows == max(len(plan.rows), 1)


@each_family
@pytest.mark.parametrize(
    ("ranks", "cp", "split"),
    [
        (2, 2, "zigzag"),
        nightly(4, 2, "auto"),
        nightly(4, 4, "contiguous"),
        nightly(4, 4, "auto"),
        nightly(3, 3, "zigzag"),
    ],
)
def test_each_sequence_gets_what_it_gets_alone(world, name, ranks, cp, split):
    world(ranks).run(compare, name, cp, split)


def padded_rows(name):
    model, stock, ids = family(name).parallel(split="auto"), family(name).stock(), tokens(2, 30)
    numbers = torch.tensor([[0] * 3 + [1] * 19 + [0] * 2 + [2] * 6, [1] * 4 + [2] * 7 + [0] * 19])
    numbers[0, 9] = 0
    with only_split():
        outputs, rows = rows_seen(model, lambda: model(ids, numbers, output_hidden_states=True))
    real = numbers > 0
    assert_same(outputs.logits[real][None], alone(stock, ids[real][None], (18, 6, 4, 7)))
    assert not outputs.hidden_states[-1][~real].any()
    assert_same(model(ids, numbers, logits_to_keep=2).logits, outputs.logits[:, -2:])
    return rows


@each_family
def test_no_work_is_spent_on_padding(world, name):
    assert sum(world(2).run(padded_rows, name)) == 18 + 6 + 4 + 7


def not_split(name):
    ids, options = tokens(1, 9), {"position_ids": positions_of((4, 5))}
    model = parallelize(family(name).build(), mesh())
    with pytest.raises(ValueError, match="came with use_cache=True"):
        model(ids, use_cache=True, **options)
    if name == "qwen":
        options["attention_mask"] = torch.block_diag(torch.ones(4, 4), torch.ones(5, 5))
        options["attention_mask"] = options["attention_mask"].tril().bool()[None, None]
        with pytest.warns(UserWarning, match="not split"), pytest.raises(ValueError, match="patch"):
            model(ids, **options)
        with pytest.warns(UserWarning, match="custom attention mask is not split"):
            logits = patch(model)(ids, **options).logits
        assert_same(logits, alone(family(name).stock(), ids, (4, 5)))


@each_family
def test_what_cannot_be_split_never_runs_together(world, name):
    world(2).run(not_split, name)


def with_images():
    kind, ids = "Qwen3_5ForConditionalGeneration", tokens(1, 21, vocabulary=90)
    ids[0, 11:15] = IMAGE_TOKEN
    inputs = {"input_ids": ids, "position_ids": positions_of((8, 13))}
    inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).long()
    inputs["pixel_values"] = torch.arange(16 * 24.0).view(16, 24).sin()
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    model = parallelize(build(kind), mesh())
    with pytest.raises(ValueError, match=r"with images need prefillkit.patch"):
        model(**inputs)
    with only_split():
        assert_same(patch(model)(**inputs).logits, patch(build(kind))(**inputs).logits)


def test_images(world):
    world(2).run(with_images)


def test_auto_zigzags_only_long_prompts():
    assert choose_split([512], 2, "auto") == choose_split([16384], 64, "auto") == "contiguous"
    assert choose_split([16384], 2, "auto") == choose_split([9, 16384], 4, "auto") == "zigzag"
    assert choose_split([16384], 2, "contiguous") == "contiguous"


@pytest.mark.parametrize("cp", [2, 3, 8])
def test_auto_deals_short_sequences_whole_and_evenly(cp):
    lengths = [*torch.randint(1, 700, (200,), generator=torch.manual_seed(0)).tolist(), 50_000]
    whole, cut = deal_short(lengths, cp, "auto")
    assert cut == [200] and sorted(n for each in whole for n in each) == list(range(200))
    rows = [sum(lengths[n] for n in each) for each in whole]
    assert max(rows) <= 1.01 * min(rows)
    assert deal_short([700, 3], cp, "auto")[1] == [0]
