"""transformers' `generate` on a parallelized model."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import CompileConfig, DynamicCache

from prefillkit.distributed import parallelize
from prefillkit.distributed.replica import Replica
from tests.distributed.cases import nightly
from tests.distributed.deepseek import build, cache_state, parallel, stock
from tests.distributed.serving import assert_same, left_padding, tokens
from tests.distributed.world import mesh, traffic

BATCH = {"input_ids": tokens(3, 23), "attention_mask": left_padding([23, 1, 9])}
SINGLE = {"input_ids": tokens(1, 11).repeat(1, 3)}
CALLS = {
    "greedy": BATCH,
    "sampling": {**BATCH, "do_sample": True},
    "beams": {**BATCH, "num_beams": 2},
    "sampled beams": {**BATCH, "num_beams": 2, "do_sample": True},
    "chunked prefill": {**BATCH, "prefill_chunk_size": 11},
    "static cache": {**BATCH, "cache_implementation": "static"},
    "no cache": {**BATCH, "use_cache": False},
    "early ends": {**BATCH, "eos_token_id": list(range(20)), "pad_token_id": 0},
    "prompt lookup": {**SINGLE, "prompt_lookup_num_tokens": 3},
}


def generate(model, name, seed=0):
    torch.manual_seed(seed)
    return model.generate(**CALLS[name], max_new_tokens=5)


def generate_on_rank(name, cp):
    return generate(parallel(cp=cp), name, seed=dist.get_rank())


@pytest.mark.parametrize(
    ("ranks", "name"), [*((2, name) for name in CALLS), nightly(4, "greedy"), (4, "sampled beams")]
)
def test_every_rank_generates_what_one_process_does(world, ranks, name):
    """At cp 2, so that four ranks also have TP."""
    expected = generate(stock(), name)
    for sequences in world(ranks).run(generate_on_rank, name, 2):
        assert sequences.tolist() == expected.tolist()


def second_turn():
    answers = []
    for model in (parallel(), stock()):
        cache = DynamicCache(config=model.config)
        history = model.generate(tokens(1, 19), cache=cache, max_new_tokens=3)
        history = torch.cat([history, tokens(1, 2, seed=1)], dim=1)
        answers.append(model.generate(history, cache=cache, max_new_tokens=5).tolist())
    assert answers[0] == answers[1]


def test_a_cached_conversation_continues(world):
    world(4).run(second_turn)


def generate_with_a_stray_rank(stray, beams):
    def stray_scores(ids, scores):
        return -scores if dist.get_rank() == stray else scores

    output = parallel(cp=2).generate(
        tokens(1, 19),
        max_new_tokens=6,
        num_beams=beams,
        logits_processor=[stray_scores],
        stopping_criteria=[lambda ids, _: torch.full((len(ids),), dist.get_rank() == stray)],
        return_dict_in_generate=True,
    )
    return output.sequences, cache_state(output.cache, torch.ones(1, 24))


@pytest.mark.parametrize(("stray", "beams"), [nightly(1, 1), nightly(2, 1), (3, 1), (3, 2)])
def test_a_rank_that_picks_other_tokens_is_overruled(world, stray, beams):
    expected = stock().generate(tokens(1, 19), max_new_tokens=6, num_beams=beams)
    results = world(4).run(generate_with_a_stray_rank, stray, beams)
    for sequences, cache in results:
        assert sequences.equal(expected)
        assert_same(cache, results[0][1])


def streamed(**options):
    streamer = mock.Mock()
    stray = [lambda ids, scores: -scores if dist.get_rank() else scores]
    call = {"max_new_tokens": 5, "logits_processor": stray, "streamer": streamer}
    sequences = parallel().generate(tokens(1, 9), **call, **options)
    streamer.end.assert_called_once()
    put = [call.args[0].flatten() for call in streamer.put.call_args_list]
    assert torch.cat(put).equal(sequences[0])


def test_every_ranks_streamer_gets_the_agreed_tokens(world):
    world(2).run(streamed)
    world(2).run(partial(streamed, prompt_lookup_num_tokens=2))


def sample_without_consensus():
    with mock.patch.object(Replica, "agree", lambda self, value: value):
        return generate_on_rank("sampling", cp=2)


def test_ranks_would_drift_without_consensus(world):
    first, second = world(2).run(sample_without_consensus)
    assert not first.equal(second)


def calls_for(new_tokens):
    model = parallel()
    return traffic(lambda: model.generate(tokens(2, 9), max_new_tokens=new_tokens))


def test_decode_sends_only_its_tokens_and_a_sign_of_life(world):
    short, long = (world(2).run(calls_for, count)[0] for count in (1, 4))
    assert long == short[:-2] + [("all_gather", 8), ("broadcast", 2 * 2 * 8)] * 3 + short[-2:]


def generate_compiled(cp):
    lengths = []

    def backend(graph, inputs):
        ids = next(x for x in inputs if isinstance(x, torch.Tensor) and x.dtype == torch.long)
        lengths.append(ids.shape[1])
        return graph.forward

    config = CompileConfig(fullgraph=True, dynamic=False, backend=backend, mode=None)
    config._compile_all_devices = True
    # While the window is not full, the stock cache recompiles at every step.
    options = {"sliding_window": 4, "experts_implementation": "batched_mm"}
    options |= {"num_hidden_layers": 2, "hc_sinkhorn_iters": 1}
    call = {"max_new_tokens": 2, "cache_implementation": "static", "prefill_chunk_size": 10}
    model = parallelize(build(**options), mesh(cp=cp))
    sequences = model.generate(tokens(1, 19), compile_config=config, **call)
    assert sequences.equal(build(**options).generate(tokens(1, 19), **call))
    torch.compiler.reset()
    return lengths


@pytest.mark.parametrize("cp", [nightly(2, id="cp2"), pytest.param(1, id="tp2")])
def test_decode_compiles_to_one_graph_and_prefill_stays_eager(world, cp):
    assert world(2).run(generate_compiled, cp) == [[1], [1]]
