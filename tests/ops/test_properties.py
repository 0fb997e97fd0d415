"""What holds for any input: the same bits however a call is run, and caches that carry over."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefillkit import ops
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ops.inputs import (
    chunk_call,
    cloned,
    conv_call,
    delta_tokens,
    outcome,
    quant_call,
    update_call,
)

LENGTHS = st.lists(st.integers(0, 70), min_size=1, max_size=5)
DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
POOLED = {
    ops.causal_conv1d_qkv: conv_call,
    ops.chunk_gated_delta_rule: chunk_call,
    ops.gated_delta_rule_update: update_call,
}


class Crowded(CpuBackend):
    """Plans for any number of threads, and leaves NaN in the workspace for a stale read to find."""

    def __init__(self, like, threads):
        super().__init__(like.isa, like.path)
        self.threads = threads

    def run(self, entry, args, device):
        context = self.context(device)
        context.threads = self.threads
        workspace = torch.full(
            (self.workspace_bytes(entry, args, context),), 255, dtype=torch.uint8
        )
        context.workspace, context.workspace_bytes = workspace.data_ptr(), len(workspace)
        self.launch(entry, args, context)


def large_calls():
    lengths = (300, 1, 0, 45)
    yield ops.causal_conv1d_qkv, conv_call(lengths, head_dim=320)
    yield ops.chunk_gated_delta_rule, chunk_call(lengths, key_size=100, value_size=120)
    yield ops.chunk_gated_delta_rule, chunk_call((401,), key_heads=1, heads=1, value_size=128)
    yield ops.gated_delta_rule_update, update_call((9, 1, 0, 30), key_size=126, value_size=120)
    yield ops.fused_transpose_split_quant, quant_call(columns=1500)


def test_the_thread_count_and_the_workspace_change_no_bit(target):
    for operator, call in large_calls():
        with target.running():
            expected = outcome(operator, call)
        for threads in (1, 2, 3, 7, 64):
            with route_cpu_tensors(Crowded(target.backend, threads)):
                assert outcome(operator, call) == expected, (operator, threads)


def test_flushing_subnormals_in_torch_changes_no_bit(target):
    tiny = {ops.fused_transpose_split_quant: quant_call(), ops.causal_conv1d_qkv: conv_call()}
    for operator, call in tiny.items():
        call["x"] *= 1e-39
        with target.running():
            expected = outcome(operator, call)
            assert torch.set_flush_denormal(True)
            try:
                assert outcome(operator, call) == expected
            finally:
                torch.set_flush_denormal(False)


def test_a_call_leaves_subnormals_switched_on(target):
    with target.running():
        ops.chunk_gated_delta_rule(**chunk_call())
    assert torch.tensor(1e-39) * 0.5 != 0


@pytest.mark.parametrize("operator", POOLED)
@given(lengths=LENGTHS, dtype=DTYPES, data=st.data())
def test_nan_neighbours_change_no_bit(target, operator, lengths, dtype, data):
    n = data.draw(st.integers(0, len(lengths) - 1))
    rows = slice(sum(lengths[:n]), sum(lengths[: n + 1]))
    crowd, alone = POOLED[operator](lengths, dtype), POOLED[operator]([lengths[n]], dtype)
    pool = "states" if "states" in crowd else "conv_states"
    for name in crowd.keys() & {"x", "q", "k", "v", "g", "beta"}:
        crowd[name].fill_(torch.nan)[rows if name == "x" else (slice(None), rows)] = alone[name]
    crowd[pool].fill_(torch.nan)[n + 1] = alone[pool][1]
    if "weight" in crowd:
        crowd["weight"] = alone["weight"]
    with target.running():
        results = [torch.utils._pytree.tree_leaves(operator(**call)) for call in (crowd, alone)]
    for together, single in zip(*results, strict=True):
        if single is not None:
            assert torch.equal(together.flatten(0, -3)[rows], single.flatten(0, -3))
    assert torch.equal(crowd[pool][n + 1], alone[pool][1])


@given(pieces=LENGTHS, dtype=DTYPES, width=st.integers(2, 4), head_dim=st.integers(1, 70))
def test_convolution_in_pieces_equals_one_call(target, pieces, dtype, width, head_dim):
    whole = conv_call([sum(pieces)], dtype, head_dim) | {"cu_seqlens": None, "history": "last"}
    whole["weight"] = whole["weight"][:, :width]
    split = cloned(whole)
    with target.running():
        expected = ops.causal_conv1d_qkv(**whole)
        parts = [ops.causal_conv1d_qkv(**split | {"x": x}) for x in whole["x"].split(pieces)]
    for one, many in zip(expected, zip(*parts, strict=True), strict=True):
        assert torch.equal(one, torch.cat(many))
    assert torch.equal(whole["conv_states"], split["conv_states"])


@given(accepted=st.lists(st.integers(1, 4), min_size=2, max_size=6), v_first=st.booleans())
def test_rejected_drafts_leave_no_trace(target, accepted, v_first):
    """Steps of four drafts, some rejected, give what the accepted tokens alone give."""
    conv, drafts = (
        conv_call([4 * len(accepted)], torch.float32),
        delta_tokens(4 * len(accepted), torch.float32),
    )
    kept = torch.cat([4 * step + torch.arange(count) for step, count in enumerate(accepted)])
    sizes = {name: conv[name] for name in ("weight", "q_dim", "k_dim", "v_dim", "head_dim")}
    cache = torch.zeros(1, 6, 128).mT
    pool = torch.zeros(4, 4, 48, 32) if v_first else torch.zeros(4, 4, 32, 48)
    convolved, outputs = [], []
    with target.running():
        for step, previous in enumerate([1, *accepted[:-1]]):
            rows, shared = slice(4 * step, 4 * step + 4), {"num_accepted_tokens": [previous]}
            resume = {"conv_states": cache, "has_initial_state": True, "history": "first"}
            convolved.append(ops.causal_conv1d_qkv(conv["x"][rows], **sizes, **resume, **shared)[2])
            tokens = (t[:, rows] for t in drafts.values())
            slots = {"state_indices": [[2, 0, 3, 1]], "state_v_first": v_first}
            outputs.append(ops.gated_delta_rule_update(*tokens, pool, **slots, **shared))
        plain_conv = ops.causal_conv1d_qkv(conv["x"][kept], **sizes)[2]
        plain_out, _ = ops.chunk_gated_delta_rule(*(t[:, kept] for t in drafts.values()))
    assert torch.equal(torch.cat(convolved)[kept], plain_conv)
    torch.testing.assert_close(torch.cat(outputs, 1)[:, kept], plain_out, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16])
def test_outputs_round_as_torch_does(target, out_dtype):
    """Through a pool, which takes fp32 inputs with nothing but a rounding."""
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (torch.arange(2**16)[:, None] << 16 | low).int().view(torch.float32).flatten()
    # AVX512_BF16 flushes subnormals, and no arithmetic yields a signalling NaN.
    x = torch.where(x.abs() < 2**-126, 0, x * 1)
    pool = torch.zeros(1, len(x), 1, dtype=out_dtype)
    sizes = {"q_dim": 0, "k_dim": 0, "v_dim": len(x), "has_initial_state": False}
    with target.running():
        ops.causal_conv1d_qkv(x[None], torch.zeros(len(x), 2), conv_states=pool, **sizes)
    torch.testing.assert_close(pool.flatten(), x.to(out_dtype), rtol=0, atol=0, equal_nan=True)


def test_silu_over_its_whole_range(target):
    c = torch.cat([torch.linspace(-120, 120, 9601), torch.tensor([1e30, -1e30, 1e-30, torch.inf])])
    weight = torch.tensor([0.0, 1.0]).expand(len(c), -1)
    with target.running():
        v = ops.causal_conv1d_qkv(c[None], weight, q_dim=0, k_dim=0, v_dim=len(c), head_dim=1)[2]
    exact = torch.nn.functional.silu(c.double())
    torch.testing.assert_close(v.flatten().double(), exact, rtol=1e-5, atol=1e-35)


WILD = st.one_of(st.integers(-3, 15), st.integers(-(2**63), 2**63 - 1))


@pytest.mark.parametrize("operator", POOLED)
@given(values=st.lists(WILD, min_size=9, max_size=9))
def test_unchecked_indices_stay_in_bounds(target, operator, values):
    """As a C caller may pass them. The sanitizer session sees stray reads too."""
    call = POOLED[operator]() | {"cu_seqlens": values[:3]}
    pool = "states" if "states" in call else "conv_states"
    if operator is ops.causal_conv1d_qkv:
        call |= {
            "cache_indices": values[3:5],
            "num_accepted_tokens": values[7:],
            "history": "first",
        }
    elif operator is ops.gated_delta_rule_update:
        call |= {"state_indices": [values[3:5], values[5:7]], "num_accepted_tokens": values[7:]}
    else:
        call |= {"state_indices": values[3:5]}
    guarded = torch.full((12, *call[pool].shape[1:]), 7.0)
    with route_cpu_tensors(target.backend, as_device=True):
        operator(**call | {pool: guarded[4:8]})
    assert (guarded[:4] == 7).all() and (guarded[8:] == 7).all()


def test_debug_mode_checks_indices_on_a_device(monkeypatch):
    call = chunk_call() | {"state_indices": [1, 99]}
    with route_cpu_tensors(CpuBackend(), as_device=True):
        assert not ops.chunk_gated_delta_rule(**call)[0][:, 3:].any()
        monkeypatch.setenv("PREFILLKIT_DEBUG", "1")
        with pytest.raises(ValueError, match="slot 99"):
            ops.chunk_gated_delta_rule(**call)
