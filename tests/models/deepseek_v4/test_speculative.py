"""Speculative generation. A vocabulary of four tokens lets a random draft be right at times."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import peft
import pytest
import torch
from accelerate import cpu_offload

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit.distributed import generate_speculative
from prefillkit.models.deepseek_v4 import speculative
from prefillkit.models.deepseek_v4.draft import recorded_streams
from prefillkit.models.deepseek_v4.sampling import Sampler
from tests.distributed.deepseek import build, build_draft, cache_state, stock
from tests.distributed.serving import assert_same, left_padding, tokens

SMALL = {"vocab_size": 4}


def prompts(lengths, seed=0):
    ids = tokens(len(lengths), max(lengths), seed, vocabulary=4)
    return {"input_ids": ids, "attention_mask": left_padding(lengths)}


def speculate(pair, inputs, **options):
    return generate_speculative(*pair, **inputs, **options, return_dict_in_generate=True)


def one_process():
    return stock(**SMALL), build_draft(stock(**SMALL))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_greedy_output_is_plain_greedy_output(count):
    inputs = prompts([1, 9, 2, 37])
    output = speculate(one_process(), inputs, num_draft_tokens=count, max_new_tokens=40)
    assert output.sequences.equal(stock(**SMALL).generate(**inputs, max_new_tokens=40))
    assert (output.accepted > 0).all() and (output.accepted < output.drafted).all()
    assert len(output.accepted.unique()) > 1


def test_each_draft_is_made_from_the_newest_streams():
    """Stale streams would only lower the acceptance rate, so no output shows them."""
    model, draft = one_process()
    prompt, proposals, honest = prompts([9])["input_ids"], [], speculative._Speculation._propose

    def propose(run, count):
        proposals.append((int(run._lengths), *honest(run, count)))
        return proposals[-1][1:]

    torch.manual_seed(0)
    options = {"num_draft_tokens": 3, "max_new_tokens": 14, "do_sample": True}
    with mock.patch.object(speculative._Speculation, "_propose", propose):
        output = speculate((model, draft), {"input_ids": prompt}, **options)
    assert output.accepted > 0 and len(proposals) > 2
    with recorded_streams(model) as streams:
        model(output.sequences)
    for cached, drafts, distributions in proposals:
        step = draft(output.sequences[:, 1 : cached + 1], streams[0][:, :cached], logits_to_keep=1)
        for ahead in range(3):
            assert_same(distributions[:, ahead], step.logits[:, 0].softmax(-1))
            step = draft(drafts[:, ahead, None], step.streams, cache=step.cache)


def test_rolled_back_caches_are_those_of_a_prefill():
    model, draft = one_process()
    inputs = prompts([1, 9, 2, 37])
    output = speculate((model, draft), inputs, num_draft_tokens=3, max_new_tokens=30)
    mask = torch.cat([inputs["attention_mask"], torch.ones(4, 29)], dim=1)
    streams = []
    with model.model.hc_head.register_forward_pre_hook(lambda _, args: streams.extend(args)):
        cache = model(output.sequences[:, :-1], mask).cache
    draft_cache = draft(output.sequences[:, 1:], streams[0], mask).cache
    assert_same(cache_state(output.cache, mask), cache_state(cache, mask))
    assert_same(cache_state(output.draft_cache, mask), cache_state(draft_cache, mask))


def test_a_draft_that_is_always_right_saves_forwards():
    model, draft = one_process()
    inputs = prompts([9])
    expected = model.generate(**inputs, max_new_tokens=13)
    # The prefill gives one token, and then each step gives three drafts and one more.
    steps = iter(expected[:, 10:].split(4, dim=1))

    def propose(run, count):
        drafts = next(steps)[:, :count]
        return drafts, torch.nn.functional.one_hot(drafts, 4).float()

    with mock.patch.object(speculative._Speculation, "_propose", propose):
        output = speculate((model, draft), inputs, num_draft_tokens=3, max_new_tokens=13)
    assert output.sequences.equal(expected)
    assert output.accepted.tolist() == output.drafted.tolist() == [9]


@pytest.mark.parametrize("max_new_tokens", [1, 2, 25])
@pytest.mark.parametrize("end", [0, [1, 3]])
def test_sequences_end_where_plain_ones_do(end, max_new_tokens):
    inputs = prompts([5, 9, 2, 7, 3, 8])
    options = {"eos_token_id": end, "pad_token_id": 2, "max_new_tokens": max_new_tokens}
    sequences = generate_speculative(*one_process(), **inputs, num_draft_tokens=3, **options)
    assert sequences.tolist() == stock(**SMALL).generate(**inputs, **options).tolist()


def test_tensors_and_arrays_work_as_lists_and_numbers_do():
    pair, inputs = one_process(), prompts([5, 9, 2])
    for end in (0, [0], [1, 3]):
        options = {"eos_token_id": end, "pad_token_id": 2, "max_new_tokens": 9}
        expected = speculate(pair, inputs, **options).sequences
        for kind in (torch.tensor, np.array):
            wrapped = {name: kind(value) for name, value in options.items()}
            assert speculate(pair, inputs, **wrapped).sequences.equal(expected)


def test_the_limit_reserves_no_memory():
    inputs = prompts([9])
    inputs["eos_token_id"] = int(stock(**SMALL).generate(**inputs, max_new_tokens=3)[0, -1])
    expected = stock(**SMALL).generate(**inputs, max_new_tokens=99)
    assert speculate(one_process(), inputs, max_new_tokens=10**30).sequences.equal(expected)


def test_a_thread_gets_only_its_own_streams():
    (model, draft), results = one_process(), []

    def run(length):
        return speculate((model, draft), prompts([length]), max_new_tokens=4).sequences

    def interrupt(*unused):
        if not results and threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(run, 5).result())

    with model.model.norm.register_forward_pre_hook(interrupt):
        results.append(run(9))
    assert_same(results, [model.generate(**prompts([n]), max_new_tokens=4) for n in (5, 9)])


def test_a_peft_model_and_models_that_are_refused():
    lora = peft.LoraConfig(target_modules=["q_b_proj"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(build(**SMALL), lora).eval(), prompts([9, 4])
    output = speculate((model, build_draft(model)), inputs, max_new_tokens=8)
    assert output.sequences.equal(model.generate(**inputs, max_new_tokens=8))
    prompt = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="cannot run the adapter 'default'"):
        build_draft(peft.get_peft_model(build(), prompt))
    with pytest.raises(ValueError, match="offloaded weights"):
        build_draft(cpu_offload(build(), "cpu"))


SAMPLES = 3000
SAMPLING = {"do_sample": True, "temperature": 1.3, "top_k": 3}


def sample(pair, seed=0):
    torch.manual_seed(seed)
    ids = prompts([2])["input_ids"].expand(SAMPLES, -1)
    output = speculate(pair, {"input_ids": ids}, num_draft_tokens=2, max_new_tokens=3, **SAMPLING)
    assert 0 < output.accepted.sum() < output.drafted.sum()
    return output.sequences[:, 2:]


def chi_squared(answers):
    """Against the exact probability of each of the 27 three-token answers that top-k allows."""
    every = torch.cartesian_prod(*[torch.arange(4)] * 3)
    logits = stock(**SMALL)(torch.cat([prompts([2])["input_ids"].expand(64, -1), every], 1)).logits
    logits = logits[:, 1:-1] / SAMPLING["temperature"]
    logits = logits.masked_fill(logits == logits.amin(-1, keepdim=True), -torch.inf)
    expected = SAMPLES * logits.softmax(-1).gather(-1, every[..., None]).prod(1)[:, 0]
    seen = (answers[:, None] == every).all(-1).sum(0)
    assert seen[expected == 0].sum() == 0
    return ((seen - expected) ** 2 / expected)[expected > 0].sum()


# The 99.9th percentile for 26 degrees of freedom.
CHI_SQUARED_LIMIT = 54.05


def test_a_draft_that_is_not_finite_is_rejected_and_sampling_stays_exact():
    model, draft = one_process()

    def spoil(module, args, output):
        for row, value in enumerate((torch.nan, torch.inf, -torch.inf)):
            output.logits[row::4] = value

    draft.register_forward_hook(spoil)
    assert chi_squared(sample((model, draft))) < CHI_SQUARED_LIMIT
    inputs = prompts([9] * 4)
    output = speculate((model, draft), inputs, max_new_tokens=20)
    assert output.sequences.equal(model.generate(**inputs, max_new_tokens=20))
    assert output.accepted[:3].tolist() == [0, 0, 0]


def test_the_distribution_check_notices_a_lax_judge():
    honest = Sampler.judge
    with mock.patch.object(Sampler, "judge", lambda self, d, q, p: honest(self, d, q / 2, p)):
        assert chi_squared(sample(one_process())) > CHI_SQUARED_LIMIT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_draft_tokens": 0}, "num_draft_tokens is 0"),
        ({"num_draft_tokens": 64}, "num_draft_tokens is 64"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"temperature": 0.5}, "without do_sample"),
        ({"do_sample": True, "top_p": 2.0}, "top_p"),
        ({"do_sample": True, "top_p": torch.nan}, "top_p is nan"),
        ({"do_sample": True, "temperature": 1e-45}, "temperature is 1e-45"),
        ({"do_sample": "no"}, "do_sample is 'no'"),
        ({"consensus": 2}, "consensus is 2"),
        ({"eos_token_id": 2**63}, "eos_token_id is 9223372036854775808"),
        ({"eos_token_id": range(10**12)}, "eos_token_id holds 1000000000000 tokens"),
        ({"eos_token_id": [0.5]}, "eos_token_id is float"),
        ({"pad_token_id": torch.tensor([1, 2])}, "pad_token_id holds 2 tokens"),
        ({"input_ids": torch.tensor([[1, 4, 0]])}, "input_ids holds 4"),
        ({"attention_mask": torch.tensor([[1, 1, 0]])}, "left padding only"),
        ({"attention_mask": torch.ones(1, 4)}, r"attention_mask has shape \(1, 4\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        generate_speculative(*one_process(), **{**prompts([3]), "max_new_tokens": 2, **options})


def test_a_draft_of_another_model_is_refused():
    with pytest.raises(ValueError, match="made for this model"):
        generate_speculative(stock(), one_process()[1], tokens(1, 3), max_new_tokens=2)
