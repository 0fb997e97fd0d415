"""The drop-in functions, against torch's own convolution and the reference recurrence."""

import ast
import inspect
from functools import partial

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from prefillkit import compat, ops
from tests.ops import fla_source
from tests.ops.inputs import chunk_call, delta_tokens, outcome

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def convolved(padded, weight, bias=None, activation=None):
    out = conv1d(padded, weight[:, None], bias, groups=len(weight))
    return silu(out) if activation else out


@pytest.mark.parametrize("activation", [None, "silu", "swish"])
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("channels_last", [False, True])
def test_causal_conv1d_fn(activation, width, channels_last):
    x = torch.randn(2, 19, 150).mT if channels_last else torch.randn(2, 150, 19)
    weight, bias = torch.randn(150, width), torch.randn(150)
    out = compat.causal_conv1d_fn(x, weight, bias, activation=activation)
    torch.testing.assert_close(
        out, convolved(pad(x, (width - 1, 0)), weight, bias, activation), **CLOSE
    )
    assert out.stride() == x.stride()


@pytest.mark.parametrize("tokens", [1, 9])
def test_initial_and_final_states(tokens):
    x, weight, initial = torch.randn(2, 20, tokens), torch.randn(20, 4), torch.randn(2, 20, 3)
    whole, target = torch.cat([initial, x], 2), torch.empty(2, 20, 3)
    out, final = compat.causal_conv1d_fn(x, weight, None, None, initial, True, target)
    torch.testing.assert_close(out, convolved(whole, weight), **CLOSE)
    assert final is target and torch.equal(final, whole[..., -3:])
    assert torch.equal(initial, whole[..., :3])
    _, final = compat.causal_conv1d_fn(x, weight, return_final_states=True)
    assert torch.equal(final, pad(x, (3, 0))[..., -3:])


def test_seq_idx_separates_sequences_and_zeroes_padding():
    x, weight = torch.randn(2, 20, 6), torch.randn(20, 4)
    seq_idx = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, -1]], dtype=torch.int32)
    expected = torch.zeros_like(x)
    for row, tokens in ((0, slice(0, 2)), (0, slice(2, 6)), (1, slice(0, 5))):
        expected[row, :, tokens] = convolved(pad(x[row, :, tokens], (3, 0)), weight)
    torch.testing.assert_close(
        compat.causal_conv1d_fn(x, weight, seq_idx=seq_idx), expected, **CLOSE
    )


@pytest.mark.parametrize("shape", [(3, 20), (3, 20, 2)])
def test_causal_conv1d_update(shape):
    x, weight, pool = torch.randn(shape), torch.randn(20, 4), torch.randn(5, 20, 6)
    slots, expected_pool = torch.tensor([4, -1, 0], dtype=torch.int32), pool.clone()
    whole = torch.cat([pool[slots], x.view(3, 20, -1)], 2)
    expected = convolved(whole[..., 3:], weight, None, "silu").view(shape)
    expected[1], expected_pool[[4, 0]] = 0, whole[[0, 2], :, -6:]
    out = compat.causal_conv1d_update(x, pool, weight, activation="silu", conv_state_indices=slots)
    torch.testing.assert_close(out, expected, **CLOSE)
    assert torch.equal(pool, expected_pool)


@pytest.mark.parametrize("tokens", [3, 50])
@pytest.mark.parametrize("v_first", [False, True])
def test_fused_recurrent_gated_delta_rule(tokens, v_first):
    initial = torch.randn(2, 4, 48, 32) if v_first else torch.randn(2, 4, 32, 48)
    options = {
        "output_final_state": True,
        "state_v_first": v_first,
        "use_qk_l2norm_in_kernel": True,
    }
    call = (
        delta_tokens(tokens, torch.float32) | options | {"cu_seqlens": torch.tensor([0, 1, tokens])}
    )
    results = compat.fused_recurrent_gated_delta_rule(**call, initial_state=initial)
    torch.testing.assert_close(
        results, ops.reference.chunk_gated_delta_rule(**call, initial_state=initial), **CLOSE
    )


def test_default_and_in_kernel_gates():
    q, k, v, g, beta = delta_tokens(5, torch.float32).values()
    A_log, dt_bias = torch.randn(2, 4)
    flags = {
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": True,
    }
    for options, gates in (
        ({}, (torch.zeros_like(g), torch.ones_like(beta))),
        (
            {"g": g, "beta": beta, "A_log": A_log, "dt_bias": dt_bias, **flags},
            (-A_log.exp() * softplus(g + dt_bias), 2 * beta.sigmoid()),
        ),
    ):
        results = compat.fused_recurrent_gated_delta_rule(q, k, v, **options)
        torch.testing.assert_close(
            results, ops.reference.chunk_gated_delta_rule(q, k, v, *gates), **CLOSE
        )


@pytest.mark.parametrize("file", ["chunk", "fused_recurrent"])
def test_the_signature_is_flash_linear_attentions(file):
    name = f"{file}_gated_delta_rule"
    source = fla_source.DELTA_RULE / f"{file}.py"
    (theirs,) = (
        node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == name
    )
    ours = inspect.getfullargspec(getattr(compat, name)).args
    assert ours == [a.arg for a in theirs.args.args]


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("tokens", [0, 2, 40])
def test_a_token_reads_its_own_number_however_they_are_arranged(width, resumes, tokens):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(6, 5, tokens), torch.randn(5, width), torch.randn(5)
    seq_idx, past = torch.randint(-1, 2, (6, tokens)), torch.randn(6, 5, width - 1) * resumes
    expected = torch.zeros_like(x)
    for row, t in (seq_idx >= 0).nonzero().tolist():
        total = bias.clone()
        for tap, source in enumerate(range(t - width + 1, t + 1)):
            if seq_idx[row, max(source, 0)] == seq_idx[row, t]:
                total += weight[:, tap] * (past if source < 0 else x)[row, :, source]
        expected[row, :, t] = silu(total)
    out = compat.causal_conv1d_fn(
        x, weight, bias, seq_idx, past if resumes else None, activation="silu"
    )
    torch.testing.assert_close(out, expected, **CLOSE)


@pytest.mark.parametrize("tokens", [1, 2, 7])
@pytest.mark.parametrize("slots", [None, [4, -1, 0]])
def test_a_ring_cache_gives_what_a_shifting_one_does(tokens, slots):
    x, weight, pool = torch.randn(3, 20, tokens), torch.randn(20, 4), torch.randn(5, 20, 5)
    pool, seen = pool if slots else pool[:3], torch.tensor([0, 3, 11], dtype=torch.int32)

    def turned(pool, by):
        pool = pool.clone()
        for slot, count in zip(slots or range(3), by.tolist(), strict=True):
            if slot >= 0:
                pool[slot] = pool[slot].roll(count, 1)
        return pool

    rings, options = turned(pool, seen), {"activation": "silu", "conv_state_indices": slots}
    out = compat.causal_conv1d_update(x, rings, weight, cache_seqlens=seen, **options)
    assert torch.equal(out, compat.causal_conv1d_update(x, pool, weight, **options))
    assert torch.equal(rings, turned(pool, seen + tokens))


@pytest.mark.parametrize(("slots", "message"), [([0, 2], "holds slot 2"), ([1, 1], "twice")])
def test_a_rings_slots_are_checked_in_a_compiled_graph(slots, message):
    update = torch.compile(compat.causal_conv1d_update, fullgraph=True, backend="aot_eager")
    x, rings, weight = torch.randn(2, 8), torch.zeros(2, 8, 4), torch.randn(8, 4)
    with pytest.raises(ValueError, match=message):
        update(x, rings, weight, None, None, torch.tensor([0, 0]), torch.tensor(slots))
    assert not rings.any()


def test_hints_and_the_old_layout_name():
    call = delta_tokens(20) | {"cu_seqlens": torch.tensor([0, 7, 20]), "output_final_state": True}
    hints = {"cu_seqlens_cpu": call["cu_seqlens"], "chunk_indices": torch.zeros(2, 2).long()}
    hints |= {"disable_recompute": True, "use_graph": True, "max_num_seqs": 2, "chunk_size": 16}
    expected = ops.chunk_gated_delta_rule(**call, state_v_first=True)
    for function, more in (
        (compat.chunk_gated_delta_rule, hints),
        (compat.fused_recurrent_gated_delta_rule, {}),
    ):
        results = function(**call, **more, transpose_state_layout=True)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_values_in_another_dtype_than_the_keys(name):
    call = delta_tokens(5, torch.float32)
    values = call.pop("v").half()
    out, _ = getattr(compat, name)(**call, v=values)
    expected, _ = ops.reference.chunk_gated_delta_rule(**call, v=values.float())
    torch.testing.assert_close(out, expected.half())


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_options_are_read_as_loosely_as_the_original_reads_them(name):
    function, A_log = partial(getattr(compat, name), **delta_tokens(5)), torch.randn(4)
    assert torch.equal(function(A_log=A_log, output_final_state=None)[0], function()[0])
    gated = function(use_gate_in_kernel=True, A_log=A_log)[0]
    assert torch.equal(function(use_gate_in_kernel=1, A_log=A_log[None, None])[0], gated)


def test_final_states_out_is_unused_unless_they_are_asked_for():
    target = torch.zeros(1, 8, 3)
    compat.causal_conv1d_fn(torch.randn(1, 8, 5), torch.randn(8, 4), final_states_out=target)
    assert not target.any()


def test_a_packed_convolution_compiles_whole():
    call = torch.randn(1, 4, 6), torch.randn(4, 4), None, torch.tensor([[0, 1, 0, 0, 2, 2]])
    compiled = torch.compile(compat.causal_conv1d_fn, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*call), compat.causal_conv1d_fn(*call))


def test_the_operators_own_keywords_still_work():
    call = chunk_call() | {"pad_slot_id": 0, "state_dtype": torch.float16}
    assert outcome(compat.chunk_gated_delta_rule, call) == outcome(ops.chunk_gated_delta_rule, call)


@pytest.mark.parametrize("packed", [False, True])
def test_the_state_before_each_chunk(packed):
    tokens = [t.view(2, 35, *t.shape[2:]) for t in delta_tokens(70, torch.float32).values()]
    initial, options = torch.randn(2, 4, 48, 32), {"state_v_first": True}
    expected = torch.stack(
        [
            ops.reference.chunk_gated_delta_rule(
                *(t[:, :end] for t in tokens), None, initial, True, **options
            )[1]
            for end in (0, 16, 32)
        ],
        dim=1,
    )
    if packed:
        *tokens, expected = (t.flatten(0, 1)[None] for t in (*tokens, expected))
        options["cu_seqlens"] = [0, 35, 70]
    _, final, states = compat.chunk_gated_delta_rule(
        *tokens, initial_state=initial, return_intermediate_states=True, chunk_size=16, **options
    )
    assert final is None
    torch.testing.assert_close(states, expected, **CLOSE)


def test_gates_for_each_channel():
    q, k, v, g, beta = delta_tokens(9, torch.float32).values()
    gk, gv, betas = -torch.rand(1, 9, 4, 32), -torch.rand_like(v), torch.rand_like(v)
    state, outs = torch.zeros(4, 32, 48), []
    for t in range(9):
        query, key = (x[0, t].repeat_interleave(2, 0) for x in (q, k))
        state = state * (g[0, t, :, None, None] + gk[0, t, :, :, None] + gv[0, t, :, None]).exp()
        change = betas[0, t] * (v[0, t] - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[..., None] * change[:, None]
        outs.append(torch.einsum("hk,hkv->hv", query, state) / 32**0.5)
    recurrent = partial(compat.fused_recurrent_gated_delta_rule, output_final_state=True)
    expected = torch.stack(outs)[None], state[None]
    torch.testing.assert_close(recurrent(q, k, v, g, gk, gv, betas), expected, **CLOSE)

    # Equal in every channel, they are the kernels' own gates.
    options = {"cu_seqlens": [0, 2, 8], "state_v_first": True, "use_qk_l2norm_in_kernel": True}
    options |= {"beta": beta, "use_beta_sigmoid_in_kernel": True, "scale": 0.5}
    results = recurrent(3 * q, k, v, gk=g[..., None].expand_as(gk), **options)
    torch.testing.assert_close(results, recurrent(3 * q, k, v, g, **options), **CLOSE)


def test_bad_options_are_refused():
    x, weight, state = torch.randn(1, 8, 2), torch.randn(8, 4), torch.zeros(1, 8, 3)
    tokens, numbers = delta_tokens(2), torch.zeros(1, 2, dtype=torch.int32)
    recurrent = compat.fused_recurrent_gated_delta_rule
    for message, call in {
        "slot 1,": lambda: compat.causal_conv1d_update(x, state, weight, None, None, [0], [1]),
        "cp_context": lambda: compat.chunk_gated_delta_rule(**tokens, cp_context=object()),
        "unheard_of": lambda: compat.chunk_gated_delta_rule(**tokens, unheard_of=1),
        "conv_state has 2 columns": lambda: compat.causal_conv1d_update(x, state[..., 1:], weight),
        "activation is 'relu'": lambda: compat.causal_conv1d_fn(x, weight, activation="relu"),
        "5 taps": lambda: compat.causal_conv1d_fn(x, torch.randn(8, 5)),
        "seq_idx was given": lambda: compat.causal_conv1d_fn(x, weight, None, numbers, state, True),
        "weight requires grad.* causal_conv1d_fn": lambda: compat.causal_conv1d_update(
            x, state, torch.nn.Parameter(weight), cache_seqlens=[0]
        ),
        "k requires grad.* chunk_gated_delta_rule": lambda: recurrent(
            **tokens | {"k": torch.nn.Parameter(tokens["k"])}, gv=tokens["v"]
        ),
        "gk has shape": lambda: recurrent(**tokens, gk=tokens["k"]),
        "allow_neg_eigval": lambda: recurrent(**tokens, allow_neg_eigval=True),
        "head_first": lambda: recurrent(**tokens, head_first=True),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not state.any()
