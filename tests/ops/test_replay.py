"""A repeated call skips its Python, and must be no different for that."""

import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from prefillkit import ops
from prefillkit.ops.conv1d_qkv import native as conv_native
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.linear import linear
from prefillkit.ops.runtime import torch_private
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch import indices, recording, replay
from prefillkit.ops.runtime.pytorch.recording import Recording
from tests.ops.inputs import (
    attention_call,
    causal_call,
    chunk_call,
    conv_call,
    delta_tokens,
    outcome,
    quant_call,
    topk_call,
    update_call,
)
from tests.ops.test_torch_library import Recorder

CONV, UPDATE = ops.causal_conv1d_qkv, ops.gated_delta_rule_update


def raw_gates():
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    return flags | {"A_log": torch.randn(4), "dt_bias": torch.randn(4)}


def norm_call():
    tensors = {"x": torch.randn(2, 3, 40), "weight": torch.randn(40), "gate": torch.randn(2, 3, 40)}
    return tensors | {"eps": 1e-6, "weight_offset": 1.0}


CALLS = {
    "conv": (CONV, conv_call),
    "conv-lists": (CONV, lambda: conv_call() | {"cache_indices": [3, 0], "history": "first"}),
    "chunk": (
        ops.chunk_gated_delta_rule,
        lambda: delta_tokens(20) | {"output_final_state": True, "state_v_first": True},
    ),
    "chunk-pool": (ops.chunk_gated_delta_rule, chunk_call),
    "update": (UPDATE, lambda: update_call() | raw_gates()),
    "verify": (
        UPDATE,
        lambda: update_call((2, 1)) | {"state_indices": torch.randperm(4).view(2, 2)},
    ),
    "quant": (ops.fused_transpose_split_quant, lambda: quant_call((0, 128, 256, 0))),
    "attention": (ops.causal_attention, causal_call),
    "sparse": (ops.sparse_attention, attention_call),
    "topk": (ops.index_topk, topk_call),
    "norm": (gated_norm, norm_call),
}


@pytest.fixture
def replays(monkeypatch):
    """The recordings that ran. A backend of its own keeps this test's apart from the others'."""
    ran, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda self, t: (ran.append(self), run(self, t))[1])
    with route_cpu_tensors(CpuBackend()):
        yield ran


def in_full(function):
    """The function as it runs when nothing is replayed."""

    def call(**arguments):
        with mock.patch.object(torch_private, "is_observed", lambda: True):
            return function(**arguments)

    return call


def warmed(function, call):
    for _ in range(3):
        function(**call)
    return call


@pytest.mark.parametrize("name", CALLS)
def test_other_tensors_of_the_same_kind_get_their_own_results(name, replays):
    function, make = CALLS[name]
    for _ in range(5):
        call = make()
        assert outcome(function, call) == outcome(in_full(function), call)
    assert len(replays) == 3
    for ours, whole in zip(
        *map(tree_leaves, (function(**call), in_full(function)(**call))), strict=True
    ):
        if whole is not None:
            assert (ours.dtype, ours.shape, ours.stride()) == (
                whole.dtype,
                whole.shape,
                whole.stride(),
            )


@pytest.mark.parametrize("name", ["conv", "chunk-pool", "update", "quant"])
def test_a_compiled_graph_replays_too(name, replays):
    function, make = CALLS[name]
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    for _ in range(5):
        call = make()
        assert outcome(compiled, call) == outcome(in_full(function), call)
    assert len(replays) >= 2


def test_results_are_fresh_and_no_tensor_is_kept(replays):
    call = warmed(UPDATE, update_call())
    first, second = UPDATE(**call), UPDATE(**call)
    assert replays and first.data_ptr() != second.data_ptr()
    references = [weakref.ref(t) for t in (first, *call.values()) if torch.is_tensor(t)]
    del call, first
    gc.collect()
    assert not any(reference() is not None for reference in references)


def with_masks(count, rows, kind):
    q, kv, window = torch.ones(1, 1, 1), torch.ones(rows, 1), torch.tensor([[0, 1]])
    attend = partial(ops.sparse_attention, q, kv, window, torch.zeros(1))
    return (partial(attend, scale=1.0 + n, kv_valid=kind([True] * rows)) for n in range(count))


def with_indices(count):
    q, kv, window = torch.ones(1, 1, 1), torch.ones(2000, 1), torch.tensor([[0, 1]])
    attend = partial(ops.sparse_attention, q, kv, window, torch.zeros(1), entries=kv)
    return (partial(attend, scale=1.0 + n, indices=torch.arange(2000)[None]) for n in range(count))


def with_experts(count):
    x = torch.ones(128, 1).bfloat16()
    counts = ([0] * n + [128] + [0] * (255 - n) for n in range(count))
    return (partial(ops.fused_transpose_split_quant, x, each) for each in counts)


@pytest.mark.parametrize(
    "calls",
    [
        partial(with_masks, 200, 1, torch.tensor),
        partial(with_masks, 3, 30_000, list),
        partial(with_masks, 40, 1000, tuple),
        partial(with_experts, 6),
    ],
    ids=["options", "long-lists", "lists", "experts"],
)
def test_new_kinds_of_call_do_not_pile_up(calls, monkeypatch):
    monkeypatch.setattr(replay, "_MOST_KINDS", replay._MOST_KINDS // 64)
    assert bytes_kept_by(calls()) < 500_000


def test_checked_index_values_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_PASSED", recording._MOST_PASSED // 16)
    assert bytes_kept_by(with_indices(20)) < 500_000


def bytes_kept_by(calls):
    with route_cpu_tensors(CpuBackend()):
        warmed(next(calls), {})
        tracemalloc.start()
        try:
            for call in calls:
                warmed(call, {})
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()


def test_one_tensor_given_twice_does_not_stand_for_both_later(replays):
    call = update_call()
    warmed(UPDATE, call | {"k": call["q"], "beta": call["g"]})
    assert replays
    assert outcome(UPDATE, call) == outcome(in_full(UPDATE), call)


@pytest.mark.parametrize(
    "change",
    [
        lambda call: {"x": call["x"].mT.contiguous().mT},
        lambda call: {"x": call["x"]._neg_view()},
        lambda call: {"x": call["x"].half()},
        lambda call: {"weight": call["weight"].mT.contiguous().mT},
        lambda call: {"cache_indices": torch.tensor([3, -1])},
        lambda call: {"cu_seqlens": torch.tensor([0, 7, 10])},
        lambda call: {"has_initial_state": False},
        lambda call: {"out_dtype": torch.float32},
    ],
)
def test_a_call_that_differs_is_not_taken_for_the_earlier_one(change, replays):
    def run(function, **changes):
        pool = call["conv_states"].clone()
        return function(**call | changes | {"conv_states": pool}), pool

    call = warmed(CONV, conv_call())
    for _ in range(4):
        call["x"] = torch.randn_like(call["x"])
        changes = change(call)
        torch.testing.assert_close(
            run(CONV, **changes), run(in_full(CONV), **changes), rtol=0, atol=0
        )


def test_counts_in_a_tensor_are_read_every_time(replays):
    x = torch.randn(256, 8).bfloat16()
    for counts in [[256, 0]] * 4 + [[128, 128]]:
        outs, _ = ops.fused_transpose_split_quant(x, torch.tensor(counts))
        assert [out.shape[1] for out in outs] == counts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_indices": torch.tensor([1, 4])}, "holds slot 4"),
        ({"state_indices": torch.tensor([2, 2])}, "slot 2 twice"),
        ({"cu_seqlens": torch.tensor([0, 3, 13])}, "ends at 13"),
        ({"g": torch.zeros(1, 12, 4, requires_grad=True)}, "g requires grad"),
        ({"k": torch.zeros(1, 12, 2, 32, dtype=torch.bfloat16, device="meta")}, "k is on meta"),
        ({"k": torch.zeros(1, 12, 2, 32, dtype=torch.bfloat16).to_sparse()}, "k is sparse"),
        ({"state_v_first": 0}, "state_v_first is 0"),
    ],
)
def test_every_check_still_holds(change, message, replays):
    call = warmed(UPDATE, update_call())
    before = call["states"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        UPDATE(**call | change)
    assert torch.equal(call["states"], before)


def test_an_index_that_was_changed_in_place_is_checked_again(replays):
    call = warmed(UPDATE, update_call())
    call["state_indices"].numpy()[0] = 9
    for _ in range(2):
        with pytest.raises(ValueError, match="holds slot 9"):
            UPDATE(**call)


def test_layers_that_take_turns_with_their_slots_are_each_checked_once(replays, monkeypatch):
    monkeypatch.setattr(indices, "check_slots", check := mock.Mock(wraps=indices.check_slots))
    call = warmed(UPDATE, update_call())
    layers = [call, call | {"state_indices": call["state_indices"].flip(0)}]
    check.reset_mock()
    for layer in layers * 3:
        UPDATE(**layer)
    assert check.call_count == 1


def test_a_call_that_outgrows_the_kept_workspace_is_launched_once(replays, monkeypatch):
    """Its size depends on the threads, which may change between replays."""
    x, weight = torch.randn(64, 512), torch.randn(512, 512)
    expected, threads, launched = linear(x, weight), torch.get_num_threads(), []
    launch = CpuBackend.launch

    def noting(backend, entry, args, context):
        launched.append(context.workspace == backend._kept.workspace.data_ptr())
        launch(backend, entry, args, context)

    monkeypatch.setattr(CpuBackend, "launch", noting)
    try:
        for count in (1, 1, 1, 8, 8, 1):
            torch.set_num_threads(count)
            assert torch.equal(linear(x, weight), expected)
    finally:
        torch.set_num_threads(threads)
    assert launched == [True, True, True, False, False, True] and replays


def test_a_list_is_told_from_an_equal_one_of_floats(replays):
    call = warmed(UPDATE, update_call() | {"state_indices": [1, 2]})
    with pytest.raises(TypeError, match=r"state_indices is torch\.float32"):
        UPDATE(**call | {"state_indices": [1.0, 2]})


def test_gradients_and_tangents_are_still_refused(replays):
    call = conv_call()
    call["weight"] = torch.nn.Parameter(call["weight"])
    with torch.no_grad():
        warmed(CONV, call)
        with forward_ad.dual_level(), pytest.raises(ValueError, match="x has a tangent"):
            CONV(**call | {"x": forward_ad.make_dual(call["x"], torch.ones_like(call["x"]))})
    with pytest.raises(ValueError, match="weight requires grad"):
        CONV(**call)


@pytest.mark.parametrize("name", CALLS)
def test_the_profiler_and_modes_still_see_the_operator(name, replays):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    function, make = CALLS[name]
    call, seen = warmed(function, make()), []
    assert replays
    with torch.profiler.profile() as profile:
        function(**call)
    with Recorder() as recorder:
        function(**call)
    with Functions():
        function(**call)
    assert sum(event.name.startswith("prefillkit::") for event in profile.events()) == 1
    assert sum(operator.namespace == "prefillkit" for operator, _ in recorder.seen) == 1
    assert sum(each.startswith("prefillkit.") for each in seen) == 1
    assert "prefillkit" in make_fx(lambda: function(**call))().code


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_write_to_a_pool_is_counted(mode, replays):
    for function, call, pool in (
        (CONV, conv_call(), "conv_states"),
        (UPDATE, update_call(), "states"),
    ):
        for _ in range(4):
            before = call[pool]._version
            with mode():
                function(**call)
                function(**call | {pool: call[pool].clone()})
            assert call[pool]._version == before + 1
    assert replays


def test_threads_share_a_recording(replays):
    calls = [update_call() for _ in range(4)]
    expected = [outcome(in_full(UPDATE), call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: outcome(UPDATE, call), calls * 50)) == expected * 50
    assert replays


def test_an_upload_just_behind_the_output_is_not_taken_for_it(replays, monkeypatch):
    # As a GPU's allocator would lay them out.
    def allocate(x, out_dtype):
        arena[:] = [torch.empty(x.nbytes + 64, dtype=torch.uint8).numpy()]
        return torch.from_numpy(arena[0][: x.nbytes]).view(out_dtype)

    def upload(tensor, device):
        if tensor is not None:
            return torch.from_numpy(arena[0][-64:]).view(tensor.dtype)[:3].copy_(tensor)
        return None

    arena, pool = [], dict.fromkeys(["conv_states", "cache_indices", "has_initial_state"])
    call = conv_call() | pool | {"cu_seqlens": [0, 3, 12]}
    expected = outcome(in_full(CONV), call)
    monkeypatch.setattr(conv_native, "_allocate", allocate)
    monkeypatch.setattr(indices, "on_device", upload)
    assert [outcome(CONV, call) for _ in range(4)] == [expected] * 4
    assert not replays


def test_a_backend_that_needs_aligned_rows_still_gets_them():
    class Strict(CpuBackend):
        row_alignment = 16

        def launch(self, entry, args, context):
            assert args.x.data % 16 == 0
            super().launch(entry, args, context)

    with route_cpu_tensors(Strict()):
        call = warmed(CONV, conv_call())
        CONV(**call | {"x": torch.randn(12 * 128 + 1).bfloat16()[1:].view(12, 128)})
