"""The drop-in functions' gradients, against those of the code that they stand in for."""

import inspect
from functools import partial

import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from prefillkit import compat
from prefillkit.ops.runtime.gating.backward_trial import gradients_of
from tests.ops import fla_source
from tests.ops.inputs import delta_tokens

their_convolution = inspect.unwrap(qwen.causal_conv1d_fn)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_gradients(ours, theirs, arguments):
    results = theirs(**arguments)
    results = results if isinstance(results, tuple) else [results]
    weights = [torch.randn_like(result) for result in results]
    expected = gradients_of(theirs, arguments, weights)
    assert all(gradient.any() for gradient in expected.values())
    # A call that comes again and again is replayed, which must not lose its graph.
    for _ in range(3):
        actual = gradients_of(ours, arguments, weights)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def filter_of(width=4):
    return {"weight": torch.randn(20, width), "bias": torch.randn(20)}


def resumed(x, initial_states=None, **options):
    past = options["weight"].shape[1] - 1
    history = x.new_zeros(*x.shape[:2], past) if initial_states is None else initial_states
    whole = torch.cat([history, x], 2)
    return their_convolution(whole, **options)[..., past:], whole[..., -past:]


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_convolution(activation, channels_last):
    x = torch.randn(2, 19, 20).mT if channels_last else torch.randn(2, 20, 19)
    assert_same_gradients(
        lambda **given: compat.causal_conv1d_fn(**given).mul_(2),
        lambda x, **others: 2 * their_convolution(x, **others),
        {"x": x, **filter_of(), "activation": activation},
    )


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("resumes", [False, True])
def test_gradients_flow_through_the_convolutions_states(tokens, width, resumes):
    arguments = {"x": torch.randn(2, 20, tokens), **filter_of(width), "activation": "silu"}
    if resumes:
        arguments["initial_states"] = torch.randn(2, 20, width - 1)
    ours = partial(compat.causal_conv1d_fn, return_final_states=True)
    assert_same_gradients(ours, resumed, arguments)


def test_one_buffer_carries_the_states_from_piece_to_piece():
    def in_pieces(x, **options):
        buffer, outs = torch.zeros(2, 20, 3), []
        states = {"initial_states": buffer, "final_states_out": buffer}
        for piece in x.split([5, 1, 6], 2):
            out, final = compat.causal_conv1d_fn(
                piece, **options, **states, return_final_states=True
            )
            assert final is buffer
            outs.append(out)
        return torch.cat(outs, 2), buffer

    arguments = {"x": torch.randn(2, 20, 12), **filter_of(), "activation": "silu"}
    assert_same_gradients(in_pieces, resumed, arguments)


@pytest.mark.parametrize("resumes", [False, True])
def test_a_gradient_reaches_only_the_tokens_of_its_own_number(resumes):
    seq_idx = torch.tensor([[0, 0, 0, 0, 0, 1, 2, 2, 2], [0, 1, 0, 0, -1, 1, 1, -1, -1]])

    def number_by_number(x, initial_states=None, **options):
        out = 0
        for number in range(3):
            own = seq_idx[:, None] == number
            history = initial_states if number == 0 else None
            out = out + own * resumed(x * own, history, **options)[0]
        return out

    arguments = {"x": torch.randn(2, 9, 20).mT, **filter_of(), "activation": "silu"}
    if resumes:
        arguments["initial_states"] = torch.randn(2, 20, 3)
    ours = partial(compat.causal_conv1d_fn, seq_idx=seq_idx)
    assert_same_gradients(ours, number_by_number, arguments)


def test_the_delta_rule_against_flash_linear_attention():
    naive = fla_source.naive_recurrence()
    options = {"scale": 0.3, "output_final_state": True}
    arguments = delta_tokens(70, torch.float32, key_heads=4) | options
    arguments["initial_state"] = torch.randn(1, 4, 32, 48)
    assert_same_gradients(compat.chunk_gated_delta_rule, naive, arguments)

    def one_by_one(initial_state, **given):
        pieces = zip(
            *(given[n].split([3, 67], 1) for n in ("q", "k", "v", "beta", "g")), strict=True
        )
        outs, finals = zip(
            *(
                naive(*piece, initial_state=state[None].mT, **options)
                for piece, state in zip(pieces, initial_state, strict=True)
            ),
            strict=True,
        )
        return torch.cat(outs, 1), torch.cat(finals).mT

    packed = partial(compat.chunk_gated_delta_rule, cu_seqlens=[0, 3, 70], state_v_first=True)
    arguments["initial_state"] = torch.randn(2, 4, 48, 32)
    assert_same_gradients(packed, one_by_one, arguments)


def test_the_delta_rule_against_transformers():
    def theirs(q, k, v, g, beta, A_log, dt_bias, **options):
        q, k = (t.repeat_interleave(2, 2) for t in (q, k))
        g = -A_log.exp() * softplus(g + dt_bias)
        rule = inspect.unwrap(qwen.torch_chunk_gated_delta_rule)
        return rule(q, k, v, g, beta.sigmoid(), **options)

    arguments = delta_tokens(150, torch.float32) | {
        "A_log": torch.randn(4) - 3,
        "dt_bias": torch.randn(4),
        "initial_state": torch.randn(1, 4, 32, 48),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    raw_gates = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    assert_same_gradients(partial(compat.chunk_gated_delta_rule, **raw_gates), theirs, arguments)


def test_the_states_before_each_chunk_carry_gradients():
    options = {"output_final_state": True, "chunk_size": 16}

    def ours(**tokens):
        results = compat.chunk_gated_delta_rule(
            **tokens, **options, return_intermediate_states=True
        )
        return results[0], results[2][:, 2]

    def theirs(**tokens):
        early = {name: t[:, :32] for name, t in tokens.items()}
        rule = partial(compat.chunk_gated_delta_rule, **options)
        return rule(**tokens)[0], rule(**early)[1]

    assert_same_gradients(ours, theirs, delta_tokens(40, torch.float32))


def test_export_is_refused_where_it_would_lose_the_gradients():
    class Convolution(torch.nn.Conv1d):
        def forward(self, x):
            return compat.causal_conv1d_fn(x, self.weight[:, 0])

    module, x = Convolution(20, 20, 4, groups=20), torch.randn(2, 20, 9)
    with pytest.raises(ValueError, match=r"loses its gradients in torch\.export"):
        torch.export.export(module, (x,))
    with torch.no_grad():
        assert torch.export.export(module, (x,)).module()(x).equal(module(x))
