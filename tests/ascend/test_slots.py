"""The kernels' own checks on slots, and the kernel that moves slots."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.ascend import EmulatedNpu
from prefillkit import ops
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

LENGTHS = (2, 0, 1, 2)
STARTS = torch.tensor([0, *LENGTHS]).cumsum(0)
#: Slots this far apart share a bit of the kernels' table.
SAME_BIT = 2**15


def convolve(slots, pool_size=6, **options):
    spec = Conv(LENGTHS, key_heads=0, value_heads=1, head_dim=16)
    x, weight, _ = spec.draw()
    pool = torch.ones(pool_size, 16, 3)
    options |= {"conv_states": pool, "cache_indices": slots, "has_initial_state": True}
    dims = spec.dims | {"head_dim": 16}
    return pool, lambda: ops.causal_conv1d_qkv(x, weight, **dims, cu_seqlens=STARTS, **options)


def scan(slots, function=ops.chunk_gated_delta_rule, **options):
    tokens, pool = Delta(LENGTHS, heads=1).draw_tokens(), torch.ones(6, 1, 128, 128)
    options |= {"states": pool, "state_indices": slots, "state_v_first": False}
    return pool, lambda: function(*tokens, cu_seqlens=STARTS, **options)


def chunk(slots, **options):
    return scan(slots, has_initial_state=True, **options)


def update(slots, **options):
    return scan(slots, ops.gated_delta_rule_update, **options)


def traps(pool, call, route="model"):
    """Whether the kernel stops the launch. If so, it must not have written the pool."""
    with route_cpu_tensors(EmulatedNpu(route), as_device=True):
        try:
            call()
        except RuntimeError as error:
            assert "the kernel trapped" in str(error) and (pool == 1).all()
            return True
    return False


@pytest.mark.parametrize("route", ["simulator", "model"])
@pytest.mark.parametrize("operator", [convolve, chunk, update])
def test_a_slot_outside_the_pool_or_used_twice(operator, route):
    for slots in ([0, 1, 2, 6], [0, 1, -2, 3], [4, 1, 2, 4], [0, 0, 2, 3], [0, 1, 2, 2**32 + 3]):
        assert traps(*operator(torch.tensor(slots)), route), slots
    assert not traps(*operator(torch.tensor([-1, 0, -1, 5])), route)
    assert not traps(*operator(torch.tensor([0, 1, 0, 0]), pad_slot_id=0), route)


def test_every_column_of_a_verification_is_checked():
    table = torch.tensor([[0, 1], [-1, -1], [2, -1], [3, 4]])
    assert not traps(*update(table))
    for slot in (0, 3, 6):
        table[3, 1] = slot
        assert traps(*update(table))


def test_slots_of_a_large_pool_are_told_apart():
    def traps_on(*slots, **options):
        return traps(*convolve(torch.tensor(slots), SAME_BIT + 9, **options))

    assert not traps_on(1, 2, SAME_BIT + 1, 3)
    assert traps_on(1, SAME_BIT + 1, 3, SAME_BIT + 1)
    assert not traps_on(1, 2, 3, 4, read_indices=torch.tensor([1, 2, SAME_BIT + 1, 4]))


@settings(max_examples=40)
@given(
    st.sampled_from([convolve, chunk]),
    st.permutations([-1, *range(6)]),
    st.lists(st.integers(-2, 6), min_size=4, max_size=4),
)
def test_the_read_slots_that_trap_are_those_that_the_cpu_refuses(operator, slots, reads):
    pool, call = operator(torch.tensor(slots[:4]), read_indices=torch.tensor(reads))
    trapped = traps(pool, call)
    with route_cpu_tensors(CpuBackend()):
        if trapped:
            with pytest.raises(ValueError, match="read_indices"):
                call()
        else:
            call()


@settings(max_examples=60)
@given(
    writes=st.permutations(range(7)),
    reads=st.lists(st.integers(-3, 6), min_size=5, max_size=5),
    lengths=st.lists(st.integers(0, 3), min_size=5, max_size=5),
    width=st.sampled_from([1, 24, 4100, 9001]),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
    apart=st.booleans(),
    moves_all=st.booleans(),
    blocks=st.integers(1, 3),
)
def test_any_moves(move_slots, writes, reads, lengths, width, dtype, apart, moves_all, blocks):
    source, other = torch.randn(2, 7, width + 3).to(dtype)[..., :width]
    states = other if apart else source
    before, expected = source.clone(), states.clone()
    npu, writes = EmulatedNpu("model", blocks), writes[:5]
    resumes = move_slots(npu, states, source, reads, writes, lengths, moves_all)

    written = {slot for slot, length in zip(writes, lengths, strict=True) if length}
    for read, own, length, resume in zip(reads, writes, lengths, resumes, strict=True):
        if read >= 0 and length and (apart or moves_all or read in written):
            expected[own] = before[read]
            assert resume == own
        else:
            assert resume == max(read, -1)
    assert torch.equal(states, expected)


def test_the_most_sequences_all_move(move_slots):
    count, npu = 4096, EmulatedNpu("model")
    states = torch.randn(count, 9)
    expected, slots = states.roll(1, 0), list(range(count))
    move_slots(npu, states, states, slots[-1:] + slots[:-1], slots, [1] * count)
    assert torch.equal(states, expected)
    with pytest.raises(ValueError, match="4097 sequences, expected at most 4096"):
        move_slots(npu, states, states, *[[1] * (count + 1)] * 3)
