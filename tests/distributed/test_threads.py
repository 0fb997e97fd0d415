"""Threads that share a parallelized model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from prefillkit.models.caches import CACHE_KEYWORD
from tests.distributed.families import each_family, family
from tests.distributed.serving import assert_same, tokens


def own_loop(model, seed):
    output = model(tokens(1, 12, seed))
    cache = {CACHE_KEYWORD: output[CACHE_KEYWORD]}
    return output.logits, model(tokens(1, 1, seed), **cache).logits


def generated(model, seed):
    return model.generate(tokens(1, 12, seed), max_new_tokens=2)


def in_another_order_on_each_rank(name, cp):
    model, stock = family(name).parallel(cp=cp), family(name).stock()
    calls = [(own_loop, 1), (own_loop, 2), (generated, 3)]
    calls = calls[::-1] if dist.get_rank() else calls
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(call, model, seed) for call, seed in calls]
    for future, (call, seed) in zip(futures, calls, strict=True):
        assert_same(future.result(), call(stock, seed))


@each_family
def test_ranks_pair_up_their_threads_calls(world, name):
    for cp in (2, 1):
        world(2).run(in_another_order_on_each_rank, name, cp)


def decode_within_a_prefill(name):
    model, stock = family(name).parallel(), family(name).stock()
    cache, results = {CACHE_KEYWORD: model(tokens(1, 12, 1))[CACHE_KEYWORD]}, []

    def decode(*unused):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(model, tokens(1, 1, 1), **cache).result().logits)

    with model.model.layers[1].register_forward_pre_hook(decode):
        assert_same(model(tokens(1, 20)).logits, stock(tokens(1, 20)).logits)
    assert_same(results, [own_loop(stock, 1)[1]])


@each_family
def test_a_thread_decodes_while_another_prefills(world, name):
    world(2).run(decode_within_a_prefill, name)
