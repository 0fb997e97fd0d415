"""A `PrefixCache` gives what a cold prefill gives, and runs only what it has not seen."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch

import prefillkit
from prefillkit import PrefixCache
from prefillkit.models.caches import CACHE_KEYWORD
from prefillkit.models.prefixes import store as storing
from tests.models.patching.test_packing import DYNAMIC_ROPE, with_images
from tests.models.qwen3_5.tiny import logits
from tests.models.qwen3_5.tiny import no_grad as no_grad
from tests.models.tiny import FAMILIES, assert_close, ids, patched, seeing, stock

EXAMPLE = Path(__file__).parents[3] / "examples/questions_on_a_file.py"
TEXT = ids(1, 40)
GENERATE = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(storing, "_LONGEST_PIECE", 13)
    monkeypatch.setattr(storing, "_FROM_THE_END", (4,))
    monkeypatch.setattr(storing, "_SHORTEST_PIECE", 2)


def edited(column, length=40, seed=2):
    return torch.cat([TEXT[:, :column], ids(1, length - column, seed=seed)], 1)


def counting(model):
    """A list that gets the length of each call."""
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: counts.append(x[0].numel()))
    return counts


def check(store, model, reference, tokens=TEXT):
    actual = logits(model, tokens[:, -1:], store.prefill(tokens))
    assert_close(actual, logits(reference, tokens)[:, -1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_resume_from_the_middle_of_earlier_ones(family):
    store, counts = PrefixCache(model := patched(family)), counting(model)
    for tokens, new in (
        (TEXT, 39),
        (TEXT, 0),
        (edited(40, 47), 7),
        (edited(36), 4),
        (edited(21), 26),
        # The last one left a piece that ends where it differed.
        (edited(21, seed=3), 18),
        (TEXT[:, :14], 0),
        (TEXT[:, :1], 0),
    ):
        counts.clear()
        check(store, model, stock(family), tokens)
        assert sum(counts) == new + 1


def test_generate_goes_on_and_changes_nothing_in_the_store():
    store, expected = PrefixCache(model := patched()), stock().generate(TEXT, **GENERATE).logits
    for mode in (torch.inference_mode, torch.no_grad, torch.no_grad):
        with mode():
            cache = store.prefill(TEXT, attention_mask=torch.ones_like(TEXT))
            assert_close(
                model.generate(TEXT, **{CACHE_KEYWORD: cache}, **GENERATE).logits, expected
            )
            cache.layers[1].keys.zero_()


def test_beams_go_on_from_it_and_prompt_lookup_is_refused():
    store, options = PrefixCache(model := patched()), GENERATE | {"num_beams": 2}
    (cache := store.prefill(TEXT)).reorder_cache(torch.zeros(2, dtype=torch.long))
    actual = model.generate(TEXT, **{CACHE_KEYWORD: cache}, **options).logits
    assert_close(actual, stock().generate(TEXT, **options).logits)
    with pytest.raises(ValueError, match="ssisted"):
        model.generate(
            TEXT,
            **{CACHE_KEYWORD: store.prefill(TEXT)},
            prompt_lookup_num_tokens=3,
            max_new_tokens=2,
        )


def test_generate_refuses_the_cache_of_another_prompt():
    model, prompt, other = patched(), ids(1, 20), ids(1, 20, seed=2)
    cache = PrefixCache(model).prefill(prompt)
    for wrong in (other, prompt[:, :10]):
        with pytest.raises(ValueError, match="do not continue the 19 tokens"):
            model.generate(wrong, max_new_tokens=2, **{CACHE_KEYWORD: cache})


def test_the_caller_may_empty_the_cache_and_fill_it_again():
    model, other = patched(), ids(1, 20, seed=2)
    stocks = stock()(other, use_cache=True)[CACHE_KEYWORD]
    stocks.reset()
    if stocks.get_seq_length():
        pytest.skip("in this transformers, reset() zeroes a cache and keeps its length")
    cache = PrefixCache(model).prefill(ids(1, 20))
    cache.reset()
    model(other[:, :-1], **{CACHE_KEYWORD: cache})
    resumed = model.generate(other, max_new_tokens=2, **{CACHE_KEYWORD: cache})
    assert resumed.equal(model.generate(other, max_new_tokens=2))


def test_a_hook_on_every_module_drops_what_it_has():
    store, counts = PrefixCache(model := patched()), counting(model)
    store.prefill(TEXT)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        store.prefill(TEXT)
    assert sum(counts) == 2 * 39


def test_images():
    store, counts = PrefixCache(model := prefillkit.patch(seeing())), counting(model)
    first = with_images(40, 1, (2, 4, 6), (23, 6, 4))
    second = first | {"pixel_values": first["pixel_values"].clone()}
    second["pixel_values"][-1, -1] += 1
    for inputs, new in ((first, 39), (second, 16), ({"input_ids": TEXT}, 39), (first, 0)):
        counts.clear()
        cache = {CACHE_KEYWORD: store.prefill(**inputs)}
        assert sum(counts) == new
        expected, tokens = seeing().generate(**inputs, **GENERATE).logits, inputs["input_ids"]
        # This leaves its own offset of positions on the model.
        model(**with_images(25, 2, (2, 8, 8)))
        assert_close(model.generate(tokens, **cache, **GENERATE).logits, expected)
        assert_close(logits(model, tokens[:, -1:], store.prefill(**inputs))[:, 0], expected[0])
    with pytest.raises(ValueError, match="ends within an image"):
        store.prefill(**with_images(25, 1, (19, 6, 4)))
    with pytest.raises(ValueError, match="came without mm_token_type_ids"):
        store.prefill(**first | {"mm_token_type_ids": None})
    with pytest.raises(ValueError, match="disagree"):
        store.prefill(**first | {"pixel_values": first["pixel_values"][1:]})


def step_one_value(model):
    """In a place that the samples miss."""
    weight = model.get_input_embeddings().weight.requires_grad_()
    weight.grad = torch.zeros_like(weight)
    weight.grad[TEXT[0, 3], 5] = 1
    torch.optim.SGD([weight], lr=1, fused=True).step()


def load_one_value(model):
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    next(iter(weights.values()))[TEXT[0, 3], 5] += 1
    model.load_state_dict(weights)


CHANGES = {
    "a fused optimiser": step_one_value,
    "loaded weights": load_one_value,
    "data": lambda model: model.get_input_embeddings().weight.data.mul_(2),
    "dtype": lambda model: model.bfloat16().float(),
    "a hook": lambda model: model.get_decoder().norm.register_forward_hook(lambda *_: None),
    "a setting": lambda model: setattr(model.get_decoder().norm, "eps", 0.1),
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.base_model.disable_adapter_layers(),
    "a merged adapter": lambda model: model.merge_adapter(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_gets_no_stale_hit(name):
    config = peft.LoraConfig(target_modules=["in_proj_qkv"], init_lora_weights=False)
    model = peft.get_peft_model(patched(), config)
    model.add_adapter("other", config)
    store, counts = PrefixCache(model.eval()), counting(model)
    store.prefill(TEXT)
    CHANGES[name](model)
    for _ in range(2):
        store.prefill(TEXT)
    assert sum(counts) == 2 * 39
    check(store, model, model)


def test_autocast_and_clear_drop_what_it_has_and_another_models_optimiser_does_not():
    store, counts = PrefixCache(model := patched()), counting(model)
    with torch.autocast("cpu", torch.bfloat16):
        store.prefill(TEXT)
    store.prefill(TEXT)
    step_one_value(patched())
    assert sum(counts) == 2 * 39 and store.nbytes
    store.clear()
    assert store.nbytes == 0


def test_it_drops_what_was_used_least_recently():
    (store := PrefixCache(model := patched())).prefill(TEXT)
    store, counts = PrefixCache(model, max_bytes=(most := 2 * store.nbytes)), counting(model)
    for seed, new in ((1, 39), (2, 39), (1, 0), (3, 39), (1, 0), (2, 39)):
        counts.clear()
        store.prefill(ids(1, 40, seed=seed))
        assert sum(counts) == new and store.nbytes <= most
    for limit in (0, most // 4):
        check(store := PrefixCache(model, max_bytes=limit), model, stock())
        assert store.nbytes <= limit


def test_threads_share_it():
    store = PrefixCache(model := patched(), max_bytes=300_000)
    prompts = [edited(column) for column in (39, 30, 14, 30, 2, 39)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda tokens: check(store, model, stock(), tokens), prompts * 2))


@pytest.mark.skipif(CACHE_KEYWORD != "cache", reason="generate takes `cache` from 5.24")
def test_the_example(tmp_path, monkeypatch, capsys):
    (file := tmp_path / "text").write_text("A few words.")
    monkeypatch.setattr(sys, "argv", ["", str(file), "--ask", "A?", "B?", "--new-tokens", "1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    *answers, total = capsys.readouterr().out.splitlines()
    assert len(answers) == 2 and total.startswith("saved")


def test_bad_input_is_named():
    store = PrefixCache(patched())
    for tokens, inputs, error, message in (
        (ids(2, 9), {}, ValueError, "2 rows"),
        (TEXT + 97, {}, IndexError, "outside the vocabulary"),
        (TEXT, {"attention_mask": TEXT > 9}, ValueError, "hides tokens"),
        (TEXT, {"position_ids": TEXT}, TypeError, "got position_ids"),
    ):
        with pytest.raises(error, match=message):
            store.prefill(tokens, **inputs)
    assert store.nbytes == 0
    with pytest.raises(ValueError, match="is training"):
        PrefixCache(patched().train()).prefill(TEXT)
    with pytest.raises(ValueError, match="depend on the length"):
        PrefixCache(patched("OlmoHybrid", rope_parameters=DYNAMIC_ROPE)).prefill(TEXT)
    with pytest.raises(ValueError, match="max_bytes is -1"):
        PrefixCache(patched(), max_bytes=-1)
