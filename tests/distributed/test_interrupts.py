"""One rank is interrupted: every rank is told, and the next request works."""

import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from prefillkit import distributed
from prefillkit.distributed import RankMismatchError, from_pretrained, plan_prefill
from prefillkit.distributed.interrupts import holding_signals, passing_signals
from prefillkit.distributed.splitting import loader
from prefillkit.models.caches import CACHE_KEYWORD
from tests.distributed.cases import nightly
from tests.distributed.families import each_family, family, needs_deepseek
from tests.distributed.serving import assert_same, tokens
from tests.distributed.test_replica import is_odd
from tests.distributed.world import mesh, traffic

IDS = tokens(1, 12)


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupted(error=KeyboardInterrupt):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_odd():
        return pytest.raises(error)
    return pytest.raises(RankMismatchError, match=rf"rank \d failed .*{error.__name__}")


def on_odd_rank(action, at):
    """A hook that acts at its call number `at`."""
    calls = itertools.count()

    def hook(*unused):
        if next(calls) == at and is_odd():
            action()

    return hook


def raising(module, at=0, error=KeyboardInterrupt):
    return module.register_forward_pre_hook(on_odd_rank(mock.Mock(side_effect=error), at))


@contextmanager
def ctrl_c_in_collective(number):
    """Python handles a signal that comes during a collective as soon as that returns."""
    hook = on_odd_rank(ctrl_c, number)

    def wrap(collective):
        return lambda *args, **kwargs: (collective(*args, **kwargs), hook())[0]

    names = ("all_gather", "broadcast", "all_reduce")
    with mock.patch.multiple(dist, **{name: wrap(getattr(dist, name)) for name in names}):
        yield


def in_each_collective(request, last_meeting, every=1):
    """A signal in the last meeting comes after the request, as far as the others can tell."""
    request()
    expected, count = request(), len(traffic(request))
    for number in range(count - last_meeting)[::-every]:
        with ctrl_c_in_collective(number), interrupted():
            request()
    assert_same(request(), expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_signal_is_held_until_the_end_or_a_second_one():
    reached = []
    with pytest.raises(KeyboardInterrupt), holding_signals():
        with holding_signals():
            ctrl_c()
        reached.append("the end")
    for second in (ctrl_c, passing_signals(at_once=True).__enter__):
        with holding_signals():
            ctrl_c()
            with pytest.raises(KeyboardInterrupt):
                second()
    assert reached and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def signalled_everywhere(cp, every):
    model = family("qwen").parallel(cp=cp)
    last_meeting = (cp > 1) + (dist.get_world_size() > cp)
    in_each_collective(lambda: model.generate(IDS, max_new_tokens=3), last_meeting, every)


@pytest.mark.parametrize(
    ("ranks", "cp", "every"), [(2, 2, 1), (2, 1, 3), (4, 2, 17), nightly(4, 2, 1)]
)
def test_ctrl_c_in_any_collective_of_generate(world, ranks, cp, every):
    world(ranks).run(signalled_everywhere, cp, every)


def signalled_while_waiting():
    model = family("qwen").parallel()
    odd_process = [None, None]
    dist.all_gather_object(odd_process, os.getpid())

    def keep_the_other_waiting(*unused):
        if not is_odd():
            time.sleep(0.2)
            os.kill(odd_process[1], number)
            time.sleep(0.1)

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for module, number, error in (  # noqa: B007 (the hook reads it)
        (model.model.layers[1], signal.SIGINT, KeyboardInterrupt),
        (model.lm_head, signal.SIGINT, KeyboardInterrupt),
        (model.model.layers[2], signal.SIGTERM, SystemExit),
    ):
        with module.register_forward_pre_hook(keep_the_other_waiting), interrupted(error):
            model(IDS)
        assert_same(model(IDS).logits, family("qwen").stock()(IDS).logits)
    signal.signal(signal.SIGTERM, before)


def test_a_signal_from_outside_while_a_rank_waits(world):
    world(2).run(signalled_while_waiting)


def own_loop(model):
    cache = {CACHE_KEYWORD: model(IDS)[CACHE_KEYWORD]}
    return [model(IDS[:, :1], **cache).logits for _ in range(2)]


def raised_in_each_step(model, stock):
    for module in (model.model.layers[1], model.model.norm):
        # The prefill, the first decode step, and one that has no meetings.
        for at, error in enumerate((SystemExit, KeyboardInterrupt, KeyboardInterrupt)):
            with raising(module, at, error), interrupted(error):
                own_loop(model)
            with raising(module, at, error), interrupted(error):
                model.generate(IDS, max_new_tokens=3)
    assert_same(own_loop(model), own_loop(stock))


def raised_under_tp(name):
    model = distributed.parallelize(family(name).build(), mesh(cp=1))
    raised_in_each_step(model, family(name).stock())
    cache = {CACHE_KEYWORD: model(IDS)[CACHE_KEYWORD]}
    # Another kind of step, which ends before the head.
    with raising(model.model.layers[1], 1), interrupted():
        for _ in range(2):
            model.model(IDS[:, :1], **cache)
    meetings = [traffic(lambda: model.generate(IDS, max_new_tokens=n)) for n in (2, 3)]  # noqa: B023
    short, long = (sent.count(("all_gather", 8)) for sent in meetings)
    assert long - short == 2


@each_family
def test_an_exception_in_a_tp_step(world, name):
    world(2).run(raised_under_tp, name)


def raised_with_spread_experts(folder):
    fill = loader.fill
    with mock.patch.object(loader, "fill") as filling, interrupted():
        filling.side_effect = lambda *args: (on_odd_rank(ctrl_c, 0)(), pytest.fail("it went on"))
        filling.side_effect = filling.side_effect if is_odd() else fill
        from_pretrained(folder, mesh(), expert_parallel=True)
    model = from_pretrained(folder, mesh(), expert_parallel=True)
    raised_in_each_step(model, family("qwen").stock(kind="Qwen3_5MoeForCausalLM"))


def test_loading_and_steps_with_spread_experts(world, tmp_path):
    family("qwen").stock(kind="Qwen3_5MoeForCausalLM").save_pretrained(tmp_path)
    world(2).run(raised_with_spread_experts, tmp_path)


def raised_in_speculation(cp):
    deepseek = family("deepseek")
    model = deepseek.build()
    draft = deepseek.build_draft(model)
    distributed.parallelize(model, mesh(cp=cp))

    def request():
        return distributed.generate_speculative(model, draft, IDS, max_new_tokens=4)

    for module, at in itertools.product((model.model.layers[1], draft.layers[0]), (0, 2)):
        with raising(module, at), interrupted():
            request()
    assert request().equal(deepseek.stock().generate(IDS, max_new_tokens=4))


@needs_deepseek
@pytest.mark.parametrize("cp", [1, 2])
def test_an_exception_in_speculation(world, cp):
    world(2).run(raised_in_speculation, cp)


def operator_calls(q_lens=(5, 3), prefix=0, scale=1.0):
    group = mesh().get_group("cp")
    plan = plan_prefill(q_lens, [prefix, 0], 2, group.rank())
    rows, dims = len(plan.rows), {"q_dim": 16, "k_dim": 16, "v_dim": 16, "head_dim": 16}
    x, gate = torch.ones(rows, 48), torch.full((1, rows, 1), -0.5)
    head, weight = torch.full((1, rows, 1, 16), 0.1), torch.full((48, 4), scale)
    return [
        lambda: plan.gather(x, group),
        lambda: distributed.cp_causal_conv1d_qkv(x, weight, plan, group, **dims),
        lambda: distributed.cp_chunk_gated_delta_rule(
            head, head, head, gate, -gate, plan, group, scale=scale
        ),
    ]


def signalled_in_operators():
    for call in operator_calls():
        in_each_collective(call, last_meeting=1)


def test_ctrl_c_in_any_collective_of_an_operator(world):
    world(2).run(signalled_in_operators)


def operators_that_differ():
    for cause, options, first in (
        ("q_lens", {"q_lens": (3, 5)}, 0),
        ("prefix_lens", {"prefix": 1}, 0),
        ("weight|scale", {"scale": 2.0}, 1),
    ):
        for call in operator_calls(**options if is_odd() else {})[first:]:
            with pytest.raises(RankMismatchError, match=cause):
                call()
    with pytest.raises(RankMismatchError, match="q_lens"):
        torch.compile(operator_calls((4, 4 + is_odd()))[0], backend="eager")()
    for call in operator_calls()[1:]:
        with torch.set_grad_enabled(is_odd()), pytest.raises(RankMismatchError, match="grad mode"):
            call()
        call()


def test_operators_compare_their_plans_and_shared_arguments(world):
    world(2).run(operators_that_differ)
