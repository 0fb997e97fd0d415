"""A parallelized DeepSeek-V4 against one stock process."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit import distributed, ops, patch, unpatch
from prefillkit.distributed import parallelize
from prefillkit.distributed.splitting.deepseek_v4 import exchange
from prefillkit.models.deepseek_v4 import chunks, selection
from tests.distributed import deepseek
from tests.distributed.cases import combinations, nightly
from tests.distributed.deepseek import (
    cache_state,
    kernel_calls,
    lower_row_ties,
    parallel,
    parallel_pair,
    stock,
)
from tests.distributed.serving import REQUESTS, Request, assert_same, left_padding, serve, tokens
from tests.distributed.world import mesh, traffic

SPLITS = ["contiguous", "zigzag"]
EXCHANGES = ["boundary", "hidden"]


@functools.cache
def expected(request, **overrides):
    return serve(stock(**overrides), request, cache_state)


def served(request, options):
    # Tiles this small put several in a piece.
    with mock.patch.object(selection, "_TILE_TOKENS", 26):
        return serve(parallel(**options), request, cache_state)


@combinations(
    cp=[2, 3, 4],
    split=SPLITS,
    exchange=EXCHANGES,
    name=REQUESTS,
    quick=[
        (2, "contiguous", "boundary", "long"),
        (2, "zigzag", "boundary", "aligned"),
        (4, "contiguous", "boundary", "one token"),
        (2, "contiguous", "hidden", "cached prefix"),
        (4, "zigzag", "boundary", "prefix leaves fewer tokens than ranks"),
        (3, "zigzag", "boundary", "chunks"),
        (4, "contiguous", "boundary", "ragged"),
        (3, "zigzag", "hidden", "ragged"),
        (3, "zigzag", "boundary", "padded prefix"),
        (2, "zigzag", "boundary", "static cache"),
        (2, "contiguous", "hidden", "static cache"),
    ],
)
def test_logits_caches_and_decode(world, cp, split, exchange, name):
    for result in world(cp).run(served, REQUESTS[name], {"split": split, "exchange": exchange}):
        assert_same(result, expected(REQUESTS[name]))


def served_without_tails(request):
    real = exchange._Tails.at
    with mock.patch.object(exchange._Tails, "at", lambda *args: real(*args) * 0):
        return serve(parallel(), request, cache_state)["logits 0"]


def test_the_comparison_notices_a_lost_tail(world):
    logits, _ = world(2).run(served_without_tails, REQUESTS["long"])
    assert (logits - expected(REQUESTS["long"])["logits 0"]).abs().max() > 0.1


@pytest.mark.parametrize("split", [nightly("contiguous"), "zigzag"])
def test_index_ties_go_to_the_lower_row(world, split):
    # Decode is left out: without `patch` it is stock's.
    request = Request(((200, 200),), decode_steps=0)
    with lower_row_ties():
        wanted = serve(stock(index_n_heads=1), request, cache_state)
    for result in world(4).run(served, request, {"split": split, "cp": 2, "index_n_heads": 1}):
        assert_same(result, wanted)


def served_without_kernels(request):
    with mock.patch.object(selection, "has_kernel", return_value=False):
        return served(request, {"split": "zigzag", "cp": 2})


def test_a_device_without_the_kernels(world):
    request = REQUESTS["prefix leaves fewer tokens than ranks"]
    for result in world(4).run(served_without_kernels, request):
        assert_same(result, expected(request))


def indexed_queries():
    with mock.patch.object(selection.ops, "index_topk", wraps=selection.ops.index_topk) as spy:
        parallel(cp=2)(tokens(1, 45))
    return sum(len(call.args[0]) for call in spy.call_args_list)


def test_tp_ranks_share_out_the_indexers_queries(world):
    assert world(4).run(indexed_queries) == [12, 11, 11, 11]


def with_a_gap():
    mask = torch.tensor([[1, 1, 0, 1, 1, 1]])
    with pytest.raises(ValueError, match="padding between a sequence's tokens"):
        parallel()(tokens(1, 6), mask)
    cache = parallel()(tokens(1, 3), mask[:, :3]).cache
    with pytest.raises(ValueError, match="padding between a sequence's tokens"):
        parallel()(tokens(1, 1), mask[:, :4], cache=cache)


def test_padding_between_tokens_is_refused(world):
    world(2).run(with_a_gap)


def served_by_replica(request, options):
    dp_rank = mesh(options["dp"], options["cp"]).get_local_rank("dp")
    own = replace(request, chunks=request.chunks[dp_rank:], seed=dp_rank)
    return own, served(own, options)


@pytest.mark.parametrize(
    ("dp", "cp", "tp", "split", "exchange"),
    [
        (1, 2, 2, "zigzag", "boundary"),
        nightly(1, 2, 2, "contiguous", "hidden"),
        (2, 2, 1, "contiguous", "boundary"),
        nightly(2, 2, 1, "zigzag", "hidden"),
        nightly(2, 2, 2, "contiguous", "boundary"),
        (1, 1, 4, "contiguous", "boundary"),
    ],
)
def test_with_dp_and_tp(world, dp, cp, tp, split, exchange):
    """Replicas get different prompts, and a different number of forwards."""
    options = {"dp": dp, "cp": cp, "split": split, "exchange": exchange}
    request = Request(((2, 0), (37, 5), (22, 22)), decode_steps=5)
    results = world(dp * cp * tp).run(served_by_replica, request, options)
    assert len({own for own, _ in results}) == dp
    for own, result in results:
        assert_same(result, expected(own))


def held_bytes(model):
    return {name: p.untyped_storage().nbytes() for name, p in model.named_parameters()}


def held_by_rank():
    return held_bytes(parallel(cp=2))


def test_tp_shrinks_the_weights(world):
    whole = held_bytes(stock())
    sharded = ("self_attn.q_b_proj", "sinks", "o_a_proj", "o_b_proj", "experts", "lm_head")
    for held in world(4).run(held_by_rank):
        for name, size in whole.items():
            assert held[name] == (size // 2 if any(part in name for part in sharded) else size)


def unusual_configuration(overrides):
    ids, mask, model = tokens(2, 30), left_padding([30, 11]), deepseek.build(**overrides)
    wanted = model(ids, mask).logits
    assert_same(parallelize(model, mesh(cp=2))(ids, mask).logits, wanted)


@pytest.mark.parametrize(
    "overrides",
    [
        {"tie_word_embeddings": True},
        {"vocab_size": 97},
        {"mlp_bias": True},
        {"layer_types": [deepseek.SLIDING] * 3},
        {"layer_types": [deepseek.HEAVY, deepseek.SPARSE, deepseek.SPARSE]},
        {"experts_implementation": "eager"},
        {"rope_parameters": {"rope_type": "yarn", "factor": 16.0}},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_other_configurations(world, overrides):
    world(4).run(unusual_configuration, overrides)


def bf16_logits(options):
    return parallel(dtype=torch.bfloat16, **options)(tokens(8, 96)).logits


@pytest.mark.parametrize(
    "options",
    [nightly({}), nightly({"exchange": "hidden"}), nightly({"split": "zigzag"}), {"cp": 2}],
    ids=str,
)
def test_bf16_is_as_near_to_fp32_as_stock_is(world, options):
    exact = stock()(tokens(8, 96)).logits

    def error(logits):
        # Rounding flips a few routing choices, whose large errors would swamp a mean.
        return (logits - exact).norm(dim=-1).median()

    allowed = 1.1 * error(stock(torch.bfloat16)(tokens(8, 96)).logits)
    for logits in world(4).run(bf16_logits, options):
        assert logits.dtype == torch.bfloat16
        assert error(logits) <= allowed


FORWARD_OPTIONS = {
    "last logit": {"logits_to_keep": 1},
    "logits across pieces": {"logits_to_keep": 9},
    "more logits than tokens": {"logits_to_keep": 99},
    "chosen logits": {"logits_to_keep": torch.tensor([20, 0, 7])},
    "logits chosen by row": {"logits_to_keep": torch.tensor([[20], [3]])},
    "hidden states": {"output_hidden_states": True, "logits_to_keep": 1},
    "router logits": {"output_router_logits": True},
    "loss": {"labels": tokens(2, 21)},
    "no cache": {"use_cache": False},
    "own positions": {"position_ids": torch.arange(5, 47, 2)[None]},
    "right padding": {"attention_mask": left_padding([21, 6]).flip(1)},
}


def forward_with(name):
    actual, wanted = (
        dict(model(tokens(2, 21), **FORWARD_OPTIONS[name]))
        for model in (parallel(split="zigzag"), stock())
    )
    assert type(actual.pop("cache", None)) is type(wanted.pop("cache", None))
    assert_same(actual, wanted)


@pytest.mark.parametrize("name", FORWARD_OPTIONS)
def test_forward_options(world, name):
    world(3).run(forward_with, name)


def other_entry_points():
    ids = tokens(2, 21)
    assert_same(parallel()(ids, return_dict=False)[0], stock()(ids).logits)
    assert_same(parallel().model(ids, return_dict=False)[0], stock().model(ids)[0])
    with pytest.warns(UserWarning, match="is not split"):
        attentions = parallel()(ids, output_attentions=True).attentions
    assert_same(attentions, stock()(ids, output_attentions=True).attentions)

    model = deepseek.build(mlp_layer_types=["moe"] * 3)
    wanted = model(ids).logits
    embedded = model.get_input_embeddings()(ids)
    assert_same(parallelize(model, mesh())(inputs_embeds=embedded).logits, wanted)


def test_other_entry_points(world):
    world(2).run(other_entry_points)


def crop_a_prefill():
    results = []
    for model in (parallel(), stock()):
        cache = DynamicCache(config=model.config)
        cache.activate_past_recording()
        model(tokens(1, 50), cache=cache)
        cache.crop(-21)
        state = cache_state(cache, torch.ones(1, 29))
        results.append((state, model(tokens(1, 70, seed=1), cache=cache).logits))
    assert_same(*results)


def test_a_recorded_prefill_can_be_cropped(world):
    world(2).run(crop_a_prefill)


def rows_seen_by_the_experts():
    model, seen = parallel(), []
    cache = DynamicCache(config=model.config)
    with model.model.layers[1].mlp.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape[1])
    ):
        model(tokens(1, 145), cache=cache)
        sent = traffic(lambda: model(tokens(1, 1), cache=cache))
    return seen, sent


def test_prefill_is_split_and_decode_is_not(world):
    assert world(2).run(rows_seen_by_the_experts) == [([73, 1], []), ([72, 1], [])]


def bytes_sent(exchange, length):
    model = parallel(exchange=exchange)
    return sum(size for _, size in traffic(lambda: model(tokens(1, length), logits_to_keep=1)))


def test_boundary_traffic_grows_only_by_compressed_entries(world):
    def growth(exchange):
        short, long = (world(2).run(bytes_sent, exchange, length)[0] for length in (128, 256))
        return (long - short) // 4  # fp32 values, for 64 more tokens a rank

    assert growth("hidden") == 3 * 64 * 48
    assert growth("boundary") == 64 // 4 * (16 + 8) + 64 // 16 * 16


def patched_and_parallelized(order):
    model = deepseek.build()
    draft = deepseek.build_draft(model)
    steps = {"patch": patch, "unpatch": unpatch, "split": lambda m: parallelize(m, mesh(cp=2))}
    for step in order.split():
        steps[step](model)
    request, ops = REQUESTS["cached prefix"], selection.ops
    assert_same(serve(model, request, cache_state), expected(request))
    ids = tokens(2, 21)
    sequences = distributed.generate_speculative(model, draft, ids, max_new_tokens=3)
    assert sequences.equal(stock().generate(ids, max_new_tokens=3))
    cache = model(ids).cache
    with mock.patch.object(ops, "sparse_attention", wraps=ops.sparse_attention) as spy:
        model(ids[:, :1], cache=cache)
    return spy.call_count


@pytest.mark.parametrize(
    ("order", "sparse_layers"),
    [
        ("patch split", 3),
        nightly("split patch", 3),
        ("split patch unpatch", 0),
        nightly("patch split unpatch patch", 3),
    ],
)
def test_with_patch_in_any_order(world, order, sparse_layers):
    assert world(4).run(patched_and_parallelized, order) == [sparse_layers] * 4


def fused_calls():
    model, draft = parallel_pair()
    streams = torch.randn(1, 20, 4, 48)
    runs = lambda: model(tokens(1, 20)), lambda: draft(tokens(1, 20), streams)
    return [[kernel_calls(run)[n] for n in ("hyper_expand", "softmax_pool")] for run in runs]


def test_a_split_prefill_and_its_draft_run_the_fused_kernels(world):
    assert world(2).run(fused_calls) == [[[6, 3], [2, 0]]] * 2


def scored_keys(split):
    model = parallel(split=split)
    with mock.patch.object(ops, "index_topk", wraps=ops.index_topk) as spy:
        model(tokens(1, 400), logits_to_keep=1)
    return sum(int(call.args[3].diff().sum()) for call in spy.call_args_list)


@pytest.mark.parametrize(
    ("split", "least", "most"), [("contiguous", 2.9, 3.1), ("zigzag", 1, 1.01)]
)
def test_zigzag_evens_out_the_indexers_work(world, split, least, most):
    counts = world(2).run(scored_keys, split)
    assert least <= max(counts) / min(counts) <= most


def in_chunks(cp, hooked_rank):
    model, ids, mask = (
        parallelize(deepseek.build(), mesh(cp=cp)),
        tokens(2, 37),
        left_padding([37, 9]),
    )
    if torch.distributed.get_rank() == hooked_rank:
        model.model.norm.register_forward_hook(lambda *_: None)
    wanted = stock()(ids, mask).logits
    with (
        mock.patch.multiple(chunks, _STREAM_BYTES=0, _LEAST_COLUMNS=16 // cp),
        mock.patch.object(
            exchange, "create_compression_mask", wraps=exchange.create_compression_mask
        ) as prefills,
    ):
        for kept in (0, 1, 7):
            assert_same(model(ids, mask, logits_to_keep=kept).logits, wanted[:, -kept:])
        count = prefills.call_count
        request = REQUESTS["padded prefix"]
        assert_same(serve(model, request, cache_state), expected(request))
    return count


@pytest.mark.parametrize(
    ("cp", "hooked_rank", "prefills"), [(2, None, 9), nightly(1, None, 9), (2, 1, 3)]
)
def test_a_long_prompt_is_cut_on_all_ranks_or_none(world, cp, hooked_rank, prefills):
    assert world(2).run(in_chunks, cp, hooked_rank) == [prefills] * 2
