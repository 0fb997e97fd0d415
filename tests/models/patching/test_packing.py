"""Several sequences in a row: each gets the logits that it gets alone, or the call is refused."""

import warnings

import peft
import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import pad

import prefillkit
from prefillkit import FallbackWarning
from prefillkit.models.caches import CACHE_KEYWORD
from prefillkit.models.qwen3_5 import attend, decoder
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients, logits
from tests.models.qwen3_5.tiny import no_grad as no_grad
from tests.models.tiny import (
    BOTH,
    DEEPSEEK,
    FAMILIES,
    alone,
    assert_close,
    build,
    ids,
    largest_allocation,
    patched,
    seeing,
    stock,
)

LENGTHS = [25, 1, 40]
TOKENS = ids(1, 66)
BOUNDS = torch.tensor([0, 25, 26, 66], dtype=torch.int32)
NUMBERS = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None]
POSITIONS = torch.cat([torch.arange(n) for n in LENGTHS])[None]
BLOCKS = (NUMBERS.T == NUMBERS).tril()[None, None]
MARKERS = {
    "cu_seq_lens_q": {"cu_seq_lens_q": BOUNDS},
    "cu_seq_lens_k": {"cu_seq_lens_k": BOUNDS},
    "seq_idx": {"seq_idx": NUMBERS},
    "position_ids": {"position_ids": POSITIONS},
    "numbered mask": {"attention_mask": NUMBERS + 1},
}
SCORING_EVERY_PAIR = [each for each in FAMILIES if each.values[0] in ("Qwen3_5", "Qwen4")]
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}


def apart(family, **changes):
    return alone(build(family, **changes) if changes else stock(family), TOKENS, LENGTHS)


def without_the_kernel(monkeypatch):
    """As on an accelerator: torch's attention, a sequence at a time."""
    monkeypatch.setattr(attend, "_torch_is_faster", lambda _: True)
    monkeypatch.setattr(attend, "SMALL_MASK", 0)
    monkeypatch.setattr(attend, "QUERY_TILE", 7)


@pytest.fixture(params=["the kernel", "torch"])
def either_attention(request, monkeypatch):
    if request.param == "torch":
        without_the_kernel(monkeypatch)


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_any_marker_alone_is_enough(family, either_attention):
    model, expected = patched(family, strict=family != "Qwen4Moe"), apart(family)
    for marker in MARKERS.values():
        output = model(TOKENS, **marker)
        assert_close(output.logits, expected)
        assert getattr(output, CACHE_KEYWORD) is None


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("Qwen3_5", "sdpa"),
        ("Qwen3_5", "eager"),
        pytest.param("DeepseekV4", "eager", marks=DEEPSEEK.marks),
    ],
)
@pytest.mark.parametrize("says_all", [False, True])
def test_what_the_collator_gives(family, attention, says_all):
    model = patched(family)
    model.set_attn_implementation(attention)
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=says_all, return_seq_idx=says_all
    )
    batch = collate([{"input_ids": x.tolist()} for x in TOKENS[0].split(LENGTHS)])
    extras = [{}, {"use_cache": False}, {"attention_mask": NUMBERS + 1}]
    for extra in extras + [{"attention_mask": torch.ones(1, 66)}] * says_all:
        assert_close(model(**batch, **extra).logits, apart(family))


@pytest.mark.parametrize("family", BOTH)
def test_positions_start_a_sequence_where_they_do_in_transformers(family):
    model, jumping = patched(family), torch.arange(66)[None] + 9 * NUMBERS
    parts = zip(TOKENS.split(LENGTHS, 1), jumping.split(LENGTHS, 1), strict=True)
    expected = torch.cat([logits(stock(family), x, position_ids=p) for x, p in parts], 1)
    assert_close(logits(model, TOKENS, position_ids=jumping, use_cache=False), expected)
    for options in (
        {"position_ids": jumping},
        {"position_ids": POSITIONS, "attention_mask": torch.ones(1, 66), "use_cache": False},
    ):
        assert_close(logits(model, TOKENS, **options), logits(stock(family), TOKENS, **options))


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_several_rows_with_padding_anywhere(family, either_attention):
    mask = torch.tensor([[0, 0] + [1] * 18 + [2] * 9 + [0], [3] * 5 + [0] + [1] * 20 + [0] * 4])
    model, tokens = patched(family, strict=False), ids(2, 30)
    with_gap = mask.index_fill(1, torch.tensor([10, 11]), 0)
    for each in (mask, with_gap):
        hidden = model.model(tokens, each).last_hidden_state
        for row, number in ((0, 1), (0, 2), (1, 3), (1, 1)):
            own = each[row] == number
            expected = logits(stock(family), tokens[row, own][None])
            assert_close(model.lm_head(hidden[row, own])[None], expected)


@pytest.mark.parametrize("family", BOTH)
def test_a_row_that_is_filled_up_to_a_bucket(family):
    tokens, positions = (pad(t, (0, 6)) for t in (TOKENS, POSITIONS))
    for extra in ({}, {"position_ids": positions, "attention_mask": torch.arange(72)[None] < 66}):
        actual = logits(patched(family), tokens, cu_seq_lens_q=BOUNDS, **extra)
        assert_close(actual[:, :66], apart(family))


@pytest.mark.parametrize("mask", [BLOCKS, torch.where(BLOCKS, 0.0, -1e30)], ids=["bool", "float"])
def test_a_mask_of_the_callers_own(mask):
    model, counting = patched(), {"position_ids": torch.arange(66)[None]}
    for options in ({}, counting, counting | {"seq_idx": NUMBERS}):
        for each in (mask, {"full_attention": mask, "linear_attention": None}):
            assert_close(logits(model, TOKENS, attention_mask=each, **options), apart("Qwen3_5"))
    with pytest.raises(ValueError, match="a kind of attention that has no mask"):
        model(TOKENS, dict.fromkeys(model.config.layer_types), seq_idx=NUMBERS)
    with pytest.warns(UserWarning, match="returns no cache"):
        assert_close(logits(model, TOKENS, attention_mask=mask, use_cache=True), apart("Qwen3_5"))


def test_branches_of_one_text_are_refused():
    sees = BLOCKS.clone()
    sees[..., 25:, :25] = True
    with pytest.raises(ValueError, match="branches of one text"):
        patched()(TOKENS, sees)
    window = torch.ones(66, 66).tril().triu(-5).bool()[None, None]
    assert_close(patched()(TOKENS, window).logits, stock()(TOKENS, window).logits)


def with_images(length, seed, *images):
    """An image is where it starts, and its rows and columns of patches."""
    tokens = ids(1, length, seed=seed)
    for start, rows, columns in images:
        tokens[0, start : start + rows * columns // 4] = 96
    patches = sum(rows * columns for _, rows, columns in images)
    return {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == 96).int(),
        "pixel_values": torch.randn(patches, 24, generator=torch.Generator().manual_seed(seed)),
        "image_grid_thw": torch.tensor([[1, *image[1:]] for image in images]),
    }


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_images_keep_the_positions_that_they_have_alone(family):
    # One sample ends in an image, and the next begins with one.
    samples = [with_images(25, 1, (2, 4, 6), (19, 6, 4)), with_images(1, 2, (0, 2, 2))]
    samples.append(with_images(40, 3, (5, 8, 4)))
    batch = {
        name: torch.cat([each[name] for each in samples], int(name.endswith("ids")))
        for name in samples[0]
    }
    expected = torch.cat([seeing(family)(**each).logits for each in samples], 1)
    model = prefillkit.patch(seeing(family), strict=True)
    for marker in MARKERS.values():
        assert_close(model(**batch, **marker).logits, expected)
    grids = torch.cat([model.model.get_rope_index(**each)[0] for each in samples], 2)
    for positions in (grids, torch.cat([POSITIONS[None], grids])):
        assert_close(model(**batch, position_ids=positions).logits, expected)
    # A collator's last batch may hold one sample.
    first = model(**samples[0], position_ids=POSITIONS[:, :25]).logits
    assert_close(first, expected[:, :25])
    # transformers now holds offsets from those images, and adds them to the positions of these.
    embedded = model.get_input_embeddings()(TOKENS)
    for marker, lengths in (({"seq_idx": NUMBERS}, LENGTHS), ({}, [66])):
        actual = model(inputs_embeds=embedded, **marker).logits
        assert_close(actual, alone(seeing(family), TOKENS, lengths))
    text = logits(model, pad(TOKENS, (0, 3)), cu_seq_lens_q=BOUNDS)[:, :66]
    assert_close(text, alone(seeing(family), TOKENS, LENGTHS))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning_is_refused(patch_first):
    def tuned(model):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return peft.get_peft_model(model, config)

    model = tuned(patched()) if patch_first else prefillkit.patch(tuned(build()))
    for marker in MARKERS.values():
        with pytest.raises(ValueError, match="packed sequences came with prompt tuning"):
            model(TOKENS, **marker)
    with pytest.raises(ValueError, match="packed sequences came with prompt tuning"):
        model.forward(TOKENS, cu_seq_lens_q=BOUNDS)
    counting = {"position_ids": torch.arange(66)[None]}
    assert_close(model(TOKENS, **counting).logits, tuned(build())(TOKENS).logits)
    torch.compiler.reset()
    with pytest.raises(ValueError, match="packed sequences came with prompt tuning"):
        torch.compile(model, backend="eager")(TOKENS, position_ids=POSITIONS)


def test_what_treats_a_row_as_one_sequence_is_refused():
    config = peft.LoraConfig(
        target_modules=["q_proj"], alora_invocation_tokens=[5], task_type="CAUSAL_LM"
    )
    with pytest.raises(ValueError, match="activated LoRA"):
        peft.get_peft_model(patched(), config)(TOKENS, position_ids=POSITIONS)
    classifier = transformers.AutoModelForSequenceClassification.from_config(stock().config)
    with pytest.raises(ValueError, match="a classifier"):
        prefillkit.patch(classifier)(TOKENS, position_ids=POSITIONS)


def test_an_attention_that_may_ignore_every_marker(monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "other", functions["sdpa"])
    model = patched(strict=False)
    model.config._attn_implementation = "other"
    with pytest.warns(FallbackWarning, match="'other'"):
        assert_close(logits(model, TOKENS, seq_idx=NUMBERS), apart("Qwen3_5"))


@pytest.mark.parametrize("family", SCORING_EVERY_PAIR)
def test_attention_that_scores_every_pair_gets_a_few_sequences_at_a_time(family, monkeypatch):
    monkeypatch.setattr(decoder, "_GROUP_TOKENS", 30)
    model, tokens = (
        patched(family),
        pad(TOKENS, (2, 3)).repeat(2, 1)[: 1 if family == "Qwen4" else 2],
    )
    model.set_attn_implementation("eager")
    actual = logits(model, tokens, attention_mask=pad(NUMBERS + 1, (2, 3)).expand_as(tokens))
    assert_close(actual[:, 2:-3], apart(family).expand(len(tokens), -1, -1))


@pytest.mark.parametrize("family", BOTH)
def test_an_exported_program(family):
    model, options = patched(family, strict=False), {"use_cache": False}
    options["attention_mask"] = (torch.arange(66) > 3).long()[None]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        program = torch.export.export(model, (TOKENS,), options).module()
    assert_close(program(TOKENS, **options).logits, stock(family)(TOKENS, **options).logits)
    with pytest.raises(RuntimeError, match="an exported program takes packed sequences only"):
        program(TOKENS, use_cache=False, attention_mask=NUMBERS + 1)


@pytest.mark.nightly
@torch.enable_grad()
def test_one_graph_trains_on_batches_of_any_length():
    torch.compiler.reset()
    compiled = torch.compile(patched().train(), fullgraph=True, backend="aot_eager")
    for length in (20, 27, 33):
        batch = {"input_ids": ids(2, length), "labels": ids(2, length)}
        batch["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [9]])).long()
        assert_close(compiled(**batch).loss, stock()(**batch).loss)


@pytest.mark.parametrize("family", ["Qwen3_5Moe", DEEPSEEK])
def test_a_numbered_mask_does_not_weigh_the_routers_loss(family):
    model = patched(family)
    losses = [
        model(TOKENS, **marker, output_router_logits=True).aux_loss
        for marker in (MARKERS["numbered mask"], MARKERS["seq_idx"])
    ]
    assert_close(*losses)


@pytest.mark.parametrize("family", BOTH)
@pytest.mark.parametrize("reentrant", [None, False, True])
@torch.enable_grad()
def test_no_gradient_crosses(family, reentrant, either_attention):
    reference, model = build(family).train(), patched(family).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    value = logits(model, TOKENS, position_ids=POSITIONS).logsumexp(2).sum()
    expected = gradients(reference, alone(reference, TOKENS, LENGTHS).logsumexp(2).sum())
    assert_same_gradients(gradients(model, value), expected)


def in_float64(model):
    model.double()


def with_a_hook_within_attention(model):
    model.model.layers[1].self_attn.q_a_proj.register_forward_hook(lambda _, __, x: x.cumsum(1))


def with_a_foreign_mixer(model):
    mixer = model.model.layers[0].linear_attn
    mixer.forward = lambda hidden_states, **_: hidden_states.cumsum(1)


@pytest.mark.filterwarnings("ignore:prefillkit (left|runs transformers)")
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("Qwen3_5", in_float64),
        ("Qwen3_5", with_a_foreign_mixer),
        pytest.param("DeepseekV4", with_a_hook_within_attention, marks=DEEPSEEK.marks),
    ],
)
def test_what_the_layers_cannot_keep_apart_runs_one_sequence_at_a_time(family, change):
    change(model := build(family))
    options = {"output_hidden_states": True, "output_router_logits": family != "Qwen3_5"}
    parts = [model(x, **options) for x in TOKENS.split(LENGTHS, 1)]
    with pytest.warns(FallbackWarning, match="one sequence at a time"):
        output = prefillkit.patch(model)(TOKENS, position_ids=POSITIONS, **options)
    assert_close(output.logits, torch.cat([each.logits for each in parts], 1))
    assert_close(output.hidden_states[1], torch.cat([each.hidden_states[1] for each in parts], 1))
    if options["output_router_logits"]:
        assert_close(output.router_logits[1], torch.cat([p.router_logits[1] for p in parts]))


def test_each_sequence_gets_its_own_frequencies_from_a_dynamic_rope():
    options = {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 16}
    with pytest.warns(FallbackWarning, match="depend on the length"):
        actual = logits(patched("OlmoHybrid", strict=False, **options), TOKENS, seq_idx=NUMBERS)
    assert_close(actual, apart("OlmoHybrid", **options))


@pytest.mark.parametrize("family", BOTH)
def test_wrapped_layers_and_a_direct_call_of_forward(family):
    model = build(family)
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    hidden = prefillkit.patch(model).model.forward(TOKENS, None, POSITIONS).last_hidden_state
    assert_close(model.lm_head(hidden), apart(family))


def test_a_decoder_with_another_librarys_forward_is_refused():
    model = build()
    model.model.forward = lambda *args, forward=model.model.forward, **kw: forward(*args, **kw)
    with pytest.warns(FallbackWarning):
        prefillkit.patch(model)
    with pytest.raises(ValueError, match="a decoder with another library's forward"):
        model(TOKENS, position_ids=POSITIONS)


@pytest.mark.parametrize("family", BOTH)
def test_one_sequence_a_row_may_use_a_cache(family):
    model = patched(family)
    cache = transformers.DynamicCache(config=model.config)
    logits(model, ids(2, 9)[:, :8], cache, cu_seq_lens_q=torch.tensor([0, 8, 16]))
    assert_close(logits(model, ids(2, 9)[:, 8:], cache), logits(stock(family), ids(2, 9))[:, 8:])


@pytest.mark.parametrize("family", BOTH)
@pytest.mark.parametrize(
    ("marker", "whole"),
    [
        ("position_ids", True),
        *(
            pytest.param(*case, marks=pytest.mark.nightly)
            for case in [
                ("position_ids", False),
                *((m, True) for m in MARKERS if m != "position_ids"),
            ]
        ),
    ],
)
def test_it_compiles(family, marker, whole):
    torch.compiler.reset()
    compiled = torch.compile(patched(family), fullgraph=whole, backend="eager")
    # Only a graph that may break can find out whether it should return a cache.
    options = MARKERS[marker] | ({"use_cache": False} if whole else {})
    assert_close(logits(compiled, TOKENS, **options), apart(family))
    if marker == "position_ids" and whole:
        options["position_ids"] = torch.arange(66)[None]
        assert_close(logits(compiled, TOKENS, **options), logits(stock(family), TOKENS))


@pytest.mark.nightly
def test_one_graph_refuses_what_it_cannot_serve():
    torch.compiler.reset()
    compiled = torch.compile(patched(), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="position_ids do not restart"):
        logits(compiled, TOKENS, cu_seq_lens_q=BOUNDS, position_ids=POSITIONS * 0)
    with pytest.raises(RuntimeError, match="expected use_cache=False"):
        logits(compiled, TOKENS, position_ids=POSITIONS)


@pytest.mark.parametrize("family", [*SCORING_EVERY_PAIR, DEEPSEEK])
def test_memory_grows_with_the_number_of_sequences(family):
    model = patched(family)

    def largest(count):
        positions = torch.arange(32).repeat(count)[None]
        return largest_allocation(lambda: model(ids(1, 32 * count), position_ids=positions))

    assert largest(100) <= 11 * largest(10)


@pytest.mark.parametrize("family", BOTH)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_cache": True}, "use_cache=False"),
        ({"position_ids": torch.arange(66)[None]}, "position_ids do not restart"),
        ({"position_ids": POSITIONS % 20}, "position_ids do not restart"),
        ({"seq_idx": NUMBERS.flip(1)}, "mark different sequences"),
        ({"cu_seq_lens_k": BOUNDS[[0, 1, 3]]}, "mark different sequences"),
        ({"attention_mask": NUMBERS.flip(1) + 1}, "mark different sequences"),
        ({"seq_idx": NUMBERS[:, 1:]}, "seq_idx has shape"),
        ({"cu_seq_lens_q": BOUNDS * 2}, "cu_seq_lens_q does not rise"),
        ({"cu_seq_lens_q": BOUNDS[[0, 2, 1, 3]]}, "cu_seq_lens_q does not rise"),
        ({"input_ids": ids(2, 33)}, "past a row's end"),
        ({"attention_mask": torch.ones(1, 1, 66, 66).tril().bool()}, "see each other"),
        ({"attention_mask": torch.zeros(1, 1, 66, 66)}, "see each other"),
        ({"is_causal": False}, "is_causal"),
        ({"chunk_size": 16}, "because of chunk_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_conflict_is_named(family, options, message):
    with pytest.raises(ValueError, match=message):
        patched(family)(**{"input_ids": TOKENS, "cu_seq_lens_q": BOUNDS} | options)


@pytest.mark.parametrize("family", BOTH)
def test_a_cache_is_refused_before_it_is_written(family):
    model = patched(family)
    cache = transformers.DynamicCache(config=model.config)
    for marker in MARKERS.values():
        with pytest.raises(ValueError, match="came with a cache"):
            logits(model, TOKENS, cache, **marker)
    assert cache.get_seq_length() == 0
