"""States from the middle of a sequence, and reading one slot while writing another."""

import pytest
import torch

from prefillkit import ops
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ops.inputs import Altering, chunk_call, cloned, conv_call, outcome, update_call

CONV, CHUNK = ops.causal_conv1d_qkv, ops.chunk_gated_delta_rule
#: Each operator's call, and its names for the pool, the slots and a state that is only read.
FORMS = {
    CONV: (conv_call, "conv_states", "cache_indices", "initial_states"),
    CHUNK: (chunk_call, "states", "state_indices", "initial_state"),
}
each_operator = pytest.mark.parametrize("operator", FORMS)


def part(call, rows):
    tokens = {name: call[name][:, rows] for name in call.keys() & {"q", "k", "v", "g", "beta"}}
    return call | (tokens or {"x": call["x"][rows]}) | {"cu_seqlens": None}


def first_output(operator, call):
    return operator(**call)[0].flatten(0, -3)


@each_operator
@pytest.mark.parametrize("offset", [1, 2, 32, 45, 100])
def test_resuming_from_a_snapshot_gives_the_same_bits(target, operator, offset):
    make, pool, slots, _ = FORMS[operator]
    call = make([100])
    short = part(cloned(call), slice(offset))
    with target.running():
        whole = first_output(
            operator, call | {"snapshot_offsets": [offset], "snapshot_indices": [0]}
        )
        operator(**short)
        resumed = part(call, slice(offset, None)) | {"read_indices": [0], slots: [2]}
        assert torch.equal(first_output(operator, resumed), whole[offset:])
    assert torch.equal(call[pool][0], short[pool][1])
    assert offset == 100 or torch.equal(call[pool][2], call[pool][1])


@each_operator
@pytest.mark.parametrize("has_pool", [False, True])
def test_snapshots_go_to_a_tensor_of_their_own(operator, has_pool):
    make, pool, slots, initial = FORMS[operator]
    call = make((5, 40), torch.float32)
    states = call[pool]
    if not has_pool:
        call |= {pool: None, slots: None, "has_initial_state": None, initial: states[:2]}
    call |= {"snapshot_offsets": torch.tensor([[1, 0], [17, 40]]), "snapshots": states.flip(0)}
    expected = cloned(call)
    getattr(ops.reference, operator.__name__)(**expected)
    # The later calls are replayed.
    for _ in range(4):
        operator(**(actual := cloned(call)))
        for name in ("snapshots", pool):
            torch.testing.assert_close(actual[name], expected[name])
        assert actual["snapshots"]._version == 1
    assert (expected["snapshots"] != call["snapshots"]).flatten(1).any(1).tolist() == [1, 0, 1, 1]


def saving(offsets, slots):
    return {"snapshot_offsets": offsets, "snapshot_indices": slots}


@each_operator
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"read_indices": [2, 1]}, r"read_indices\[0\] holds slot 2, which this call also writes"),
        ({"read_indices": [1, 1]}, r"read_indices\[1\] holds slot 1, which"),
        ({"read_indices": [0, 4]}, r"read_indices\[1\] holds 4, expected 0 to 3"),
        ({"read_indices": [0, 0]} | saving([1, 0], [0, 0]), r"read_indices\[0\] holds slot 0"),
        ({"read_indices": [0]}, "read_indices has shape"),
        (saving([1, 1], [0, 0]), r"snapshot_indices\[1\] holds slot 0, which this call writes tw"),
        (saving([1, 1], [2, 0]), r"snapshot_indices\[0\] holds slot 2"),
        (saving([1, 1], [0, 4]), r"snapshot_indices\[1\] holds 4, expected 0 to 3"),
        (saving([4, 1], [0, 3]), r"snapshot_offsets\[0\] holds 4, expected 1 to 3"),
        (saving([-1, 1], [0, 3]), r"snapshot_offsets\[0\] holds -1"),
        (saving([[0, 0], [5, 4]], [[0, 0], [0, 3]]), r"offsets\[1\] holds 4, expected 5 to 9"),
        (saving([1, 1], [[0], [3]]), "snapshot_indices has shape"),
        (saving([1, 1], None), "snapshot_offsets was given, but it needs snapshots"),
        (saving(None, [0, 3]), "snapshot_indices was given, but it needs snapshot_offsets"),
        (saving([1, 1], None) | {"snapshots": torch.zeros(2)}, "snapshots has shape"),
    ],
)
def test_bad_slots_are_refused_with_nothing_written(operator, change, message):
    make, pool, *_ = FORMS[operator]
    call = make() | change
    before = call[pool].clone()
    with pytest.raises(ValueError, match=message):
        operator(**call)
    assert torch.equal(call[pool], before)


@each_operator
def test_the_pool_may_be_named_as_the_snapshots(operator):
    make, pool, *_ = FORMS[operator]
    call = make() | saving([2, 4], [0, 3])

    def naming(**call):
        return operator(**call, snapshots=call[pool])

    assert outcome(naming, call) == outcome(operator, call)


def test_a_kernel_that_would_ignore_them_refuses_them():
    backend = Altering(lambda args: setattr(args, "read_indices", args.state_indices))
    with route_cpu_tensors(backend), pytest.raises(ValueError, match="takes no read_indices"):
        ops.gated_delta_rule_update(**update_call())


@each_operator
def test_gradients_are_refused(operator):
    make, pool, slots, initial = FORMS[operator]
    call = make()
    given = {initial: call[pool][:2].requires_grad_(), "snapshots": call[pool][2:]}
    call |= {pool: None, slots: None, "has_initial_state": None, "snapshot_offsets": [1, 1]}
    with pytest.raises(ValueError, match="saves snapshots is forward-only"):
        operator(**call | given)
