"""The registered operators under opcheck and torch.compile."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from prefillkit import ops
from tests.ops.inputs import (
    chunk_call,
    cloned,
    conv_call,
    delta_tokens,
    outcome,
    quant_call,
    update_call,
)


def quantise_into(x, tokens_per_expert, outs, scales):
    return ops.fused_transpose_split_quant(x, tokens_per_expert, out=(outs, scales))


def calls():
    outs, scales = ops.fused_transpose_split_quant(**quant_call())
    targets = {"outs": [t.clone() for t in outs], "scales": [t.clone() for t in scales]}
    transposed = {"conv_states": torch.randn(4, 6, 128).mT, "history": "first"}
    stateless = {"conv_states": None, "cache_indices": None, "has_initial_state": None}
    verify = {"state_indices": torch.tensor([[3, 1], [0, 2]]), "num_accepted_tokens": [2, 1]}
    counts = {"tokens_per_expert": torch.tensor([128, 0, 256])}
    return {
        "conv": (ops.causal_conv1d_qkv, conv_call() | transposed),
        "conv-stateless": (ops.causal_conv1d_qkv, conv_call() | stateless | {"cu_seqlens": [0, 5]}),
        "chunk": (ops.chunk_gated_delta_rule, delta_tokens(20) | {"output_final_state": True}),
        "chunk-pool": (
            ops.chunk_gated_delta_rule,
            chunk_call() | {"has_initial_state": [True, False]},
        ),
        "update": (ops.gated_delta_rule_update, update_call((2, 1)) | verify),
        "quant": (ops.fused_transpose_split_quant, quant_call()),
        "quant-tensor-counts": (ops.fused_transpose_split_quant, quant_call() | counts),
        "quant-into": (quantise_into, quant_call() | targets),
    }


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", calls())
def test_opcheck(name):
    function, call = calls()[name]
    with Recorder() as recorder:
        function(**call)
    ((operator, args),) = [seen for seen in recorder.seen if seen[0].namespace == "prefillkit"]
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", calls())
def test_traces_as_one_graph(name, dynamic):
    function, call = calls()[name]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert outcome(compiled, call) == outcome(function, call)


@pytest.mark.parametrize("name", calls())
def test_inductor_compiles_each_form(name):
    function, call = calls()[name]
    torch.compiler.reset()
    assert outcome(torch.compile(function, fullgraph=True), call) == outcome(function, call)


def test_inductor_updates_the_pools():
    def layer(conv, delta, quant):
        return (
            ops.causal_conv1d_qkv(**conv),
            ops.chunk_gated_delta_rule(**delta, has_initial_state=True)[0],
            ops.gated_delta_rule_update(**delta),
            ops.fused_transpose_split_quant(**quant)[1],
            conv["conv_states"],
            delta["states"],
        )

    inputs = calls()["conv"][1], update_call(), quant_call()
    compiled = torch.compile(layer, fullgraph=True)
    torch.testing.assert_close(
        compiled(*map(cloned, inputs)), layer(*map(cloned, inputs)), rtol=0, atol=0
    )


def test_a_forward_mode_tangent_is_refused():
    call = conv_call()
    with forward_ad.dual_level():
        ops.causal_conv1d_qkv(**call)
        call["x"] = forward_ad.make_dual(call["x"], torch.ones_like(call["x"]))
        with pytest.raises(ValueError, match="x has a tangent"):
            ops.causal_conv1d_qkv(**call)


def test_slices_of_a_fused_projection_are_not_copied():
    conv, delta = calls()["conv"][1], chunk_call()
    conv["x"] = torch.randn(12, 200).bfloat16()[:, 8:136]
    delta["v"] = torch.randn(1, 12, 300).bfloat16()[..., 8:200].unflatten(2, (4, 48))
    with torch.profiler.profile() as profile:
        ops.causal_conv1d_qkv(**conv)
        ops.chunk_gated_delta_rule(**delta)
    events = {event.name for event in profile.events()}
    assert "prefillkit::_conv1d_qkv_pool" in events
    assert not events & {"aten::clone", "aten::copy_"}
