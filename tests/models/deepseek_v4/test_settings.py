"""`generate_speculative` and the model's generation_config, against `generate`."""

import copy
import functools

import pytest
import torch
from transformers import (
    CompileConfig,
    GenerationConfig,
    SynthIDTextWatermarkingConfig,
    WatermarkingConfig,
)

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit.distributed import generate_speculative
from prefillkit.models.deepseek_v4 import settings
from tests.distributed.deepseek import SLIDING, build, build_draft
from tests.distributed.serving import left_padding, tokens

VOCABULARY = 6
IDS, MASK = tokens(3, 5, vocabulary=VOCABULARY), left_padding([5, 2, 4])
FIELDS = [name for name in vars(GenerationConfig()) if name[0] != "_"]
ENDS, LIMIT = {"eos_token_id": [0, 2, 4]}, {"max_new_tokens": 8}

#: A field -> a value, and the other settings with which that changes the greedy output.
GREEDY = {
    "max_new_tokens": (3, {}),
    "max_length": (7, {"max_new_tokens": None}),
    "min_new_tokens": (5, ENDS),
    "min_length": (10, ENDS),
    "eos_token_id": ([0, 2, 4], {}),
    "pad_token_id": (5, ENDS),
    "repetition_penalty": (9.0, {}),
    "encoder_repetition_penalty": (9.0, {}),
    "no_repeat_ngram_size": (2, {}),
    "encoder_no_repeat_ngram_size": (1, {}),
    "exponential_decay_length_penalty": ((1, 3.0), {"eos_token_id": 5}),
    "watermarking_config": (WatermarkingConfig(greenlist_ratio=0.5, bias=9.0), {}),
    "bad_words_ids": ([[n, (n + 1) % 6] for n in range(6)] + [[n, n] for n in range(6)], {}),
    "sequence_bias": ([[[3], 1.0], [[3, 1], 9.0]], {}),
    "suppress_tokens": ([0, 1, 2], {}),
    "begin_suppress_tokens": ([0, 1, 2, 3, 4], {}),
    "forced_eos_token_id": (5, {}),
}
#: A field -> a value that changes what is sampled.
SAMPLED = {
    "do_sample": True,
    "temperature": 0.3,
    "top_k": 2,
    "top_p": 0.5,
    "min_p": 0.5,
    "top_h": 0.5,
    "typical_p": 0.4,
    "epsilon_cutoff": 0.2,
    "eta_cutoff": 0.9,
    "num_return_sequences": 2,
}
#: These leave the tokens of these prompts as they are.
UNSEEN = {
    **dict.fromkeys(("renormalize_logits", "remove_invalid_values", "disable_compile"), True),
    **dict.fromkeys(("early_stopping", "low_memory"), True),
    **dict.fromkeys(("forced_bos_token_id", "bos_token_id", "decoder_start_token_id"), 1),
    **dict.fromkeys(("prefill_chunk_size", "max_matching_ngram_size", "num_beam_groups"), 2),
    **dict.fromkeys(("num_assistant_tokens", "assistant_lookbehind", "target_lookbehind"), 3),
    **dict.fromkeys(("length_penalty", "diversity_penalty", "assistant_confidence_threshold"), 0.5),
    "cache_config": {},
    "max_cache_len": 99,
    "compile_config": CompileConfig(),
    "continuous_batching_config": {},
    "num_assistant_tokens_schedule": "heuristic",
    "speculation_type": "dflash",
    "transformers_version": "5.0.0",
}
#: With these `generate` would take another way to the same tokens.
OTHER_WAYS = {
    "use_cache": False,
    "use_mtp": True,
    "prompt_lookup_num_tokens": 2,
    "assistant_early_exit": 1,
}
REFUSED = {
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions"), True),
    **dict.fromkeys(("output_hidden_states", "token_healing", "is_assistant"), True),
    **dict.fromkeys(("penalty_alpha", "guidance_scale", "assistant_ensemble_weight"), 0.5),
    "num_beams": 2,
    "max_time": 9.0,
    "stop_strings": ["."],
    "cache_implementation": "quantized",
    "dola_layers": "high",
    "constraints": [],
    "force_words_ids": [[1]],
    "watermarking_config": SynthIDTextWatermarkingConfig(ngram_len=2, keys=[1, 2]),
}


@functools.cache
def _pair():
    sizes = {"num_hidden_layers": 1, "layer_types": [SLIDING], "mlp_layer_types": ["moe"]}
    model = build(vocab_size=VOCABULARY, **sizes)
    return model, build_draft(model)


def pair(**fields):
    model, draft = _pair()
    model.generation_config = GenerationConfig()
    vars(model.generation_config).update(copy.deepcopy(LIMIT | fields))
    return model, draft


def both(fields, ids=IDS, mask=MASK, **arguments):
    """What `generate_speculative` and `generate` return, from one seed."""
    model, draft = pair(**fields)
    speculate = functools.partial(generate_speculative, model, draft, num_draft_tokens=2)
    outputs = []
    for call in (speculate, model.generate):
        torch.manual_seed(0)
        outputs.append(call(ids, attention_mask=mask, **arguments).tolist())
    return outputs


def test_every_field_has_a_case():
    cases = {*GREEDY, *SAMPLED, *UNSEEN, *OTHER_WAYS, *REFUSED, "return_dict_in_generate"}
    assert not set(FIELDS) - cases


@pytest.mark.parametrize("name", GREEDY)
def test_greedy_output_follows(name):
    value, others = GREEDY[name]
    ours, stock = both(others | {name: value})
    assert ours == stock != pair(**others | LIMIT)[0].generate(IDS, attention_mask=MASK).tolist()


@pytest.mark.parametrize("name", SAMPLED)
def test_the_first_token_is_drawn_as_generate_draws_it(name):
    prompts = {"ids": IDS.repeat(30, 1), "mask": MASK.repeat(30, 1), "max_new_tokens": 1}
    ours, stock = both({"do_sample": True, name: SAMPLED[name]}, **prompts)
    assert ours == stock != both({"do_sample": name != "do_sample"}, **prompts)[1]


def test_the_other_fields_change_no_token():
    ours, stock = both(UNSEEN)
    assert ours == stock
    assert generate_speculative(*pair(**OTHER_WAYS), IDS, attention_mask=MASK).tolist() == stock
    output = generate_speculative(*pair(return_dict_in_generate=True), IDS, attention_mask=MASK)
    assert output.sequences.tolist() == stock
    ours, stock = both({"forced_bos_token_id": 5}, IDS[:, :1], None)
    assert ours == stock and {row[1] for row in ours} == {5}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name_unless_turned_off(name):
    model, draft = pair(**{name: REFUSED[name]}, return_dict_in_generate=True)
    with pytest.raises(ValueError, match=f"cannot follow {name}="):
        generate_speculative(model, draft, IDS)
    generate_speculative(model, draft, IDS, max_new_tokens=1, **{name: None})


def test_a_field_that_is_not_known_is_refused(monkeypatch):
    monkeypatch.setattr(settings, "FOLLOWED", tuple(set(settings.FOLLOWED) - {"min_p"}))
    with pytest.raises(ValueError, match="cannot follow min_p="):
        generate_speculative(*pair(min_p=0.1), IDS)


def test_arguments_override_the_config():
    fields = {"do_sample": True, "temperature": 0.0, "no_repeat_ngram_size": 1, **ENDS}
    arguments = {"do_sample": False, "no_repeat_ngram_size": 3, "eos_token_id": 5}
    ours, stock = both(fields, max_new_tokens=12, **arguments)
    assert ours == stock
    endless = generate_speculative(*pair(**ENDS), IDS, attention_mask=MASK, eos_token_id=[])
    assert endless.tolist() == both({})[1]
    with pytest.raises(TypeError, match="takes no argument streamer"):
        generate_speculative(*pair(), IDS, streamer=print)
    with pytest.raises(TypeError, match="max_new_tokens is required"):
        generate_speculative(*pair(max_new_tokens=None), IDS)


def test_the_padding_token_marks_padding_where_there_is_no_mask():
    ids = IDS.clamp_min(1) * MASK.long()
    ours, stock = both({"pad_token_id": 0}, ids, None)
    assert ours == stock != both({}, ids, None)[1]
    with pytest.raises(ValueError, match="pad_token_id marks the padding"):
        generate_speculative(*pair(pad_token_id=0), ids.flip(1))


def test_sampling_with_a_history_keeps_the_targets_distribution():
    """No token may come twice, so 24 answers are left, and a fifth token would have no choice."""
    count, prompt, temperature = 1200, torch.tensor([[4, 5]]), 2.0
    model, draft = pair(do_sample=True, no_repeat_ngram_size=1, temperature=temperature)
    torch.manual_seed(0)
    options = {"num_draft_tokens": 2, "max_new_tokens": 4, "return_dict_in_generate": True}
    output = generate_speculative(model, draft, prompt, num_return_sequences=count, **options)
    assert 0 < output.accepted.sum() < output.drafted.sum()

    answers, seen = output.sequences.unique(dim=0, return_counts=True)
    assert len(answers) == 24 and (answers.sort().values == torch.arange(6)).all()
    is_used = torch.nn.functional.one_hot(answers).cumsum(1).bool()
    scores = (model(answers).logits / temperature).masked_fill(is_used, -torch.inf)[:, 1:-1]
    expected = count * scores.softmax(-1).gather(-1, answers[:, 2:, None]).prod(1)[:, 0]
    # The 99.9th percentile for 23 degrees of freedom.
    assert ((seen - expected) ** 2 / expected).sum() < 49.73


def test_rope_that_rescales_is_refused_from_where_it_would():
    rope = {"rope_type": "dynamic", "factor": 4.0}
    model = build(vocab_size=VOCABULARY, rope_parameters=rope, max_position_embeddings=12)
    draft = build_draft(model)
    output = generate_speculative(model, draft, IDS, max_new_tokens=6)
    assert output.equal(model.generate(IDS, max_new_tokens=6))
    with pytest.raises(ValueError, match="dynamic rope changes past 12 tokens"):
        generate_speculative(model, draft, IDS, max_new_tokens=7)
