"""The registered operators under opcheck and torch.compile."""

import pytest
import torch
import torch._dynamo.testing
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from prefillkit import ops
from tests.ops.inputs import (
    attention_call,
    chunk_call,
    cloned,
    conv_call,
    delta_tokens,
    outcome,
    paged_call,
    quant_call,
    topk_call,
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
    forks = {"read_indices": [0, 0], "snapshot_offsets": [0, 4], "snapshot_indices": [0, 3]}
    apart = {
        "snapshot_offsets": [[3, 9]],
        "snapshots": torch.zeros(2, 4, 32, 48),
        "state_v_first": False,
    }
    return {
        "conv": (ops.causal_conv1d_qkv, conv_call() | transposed),
        "conv-stateless": (ops.causal_conv1d_qkv, conv_call() | stateless | {"cu_seqlens": [0, 5]}),
        "chunk": (ops.chunk_gated_delta_rule, delta_tokens(20) | {"output_final_state": True}),
        "chunk-pool": (
            ops.chunk_gated_delta_rule,
            chunk_call() | {"has_initial_state": [True, False]},
        ),
        "conv-snapshots": (ops.causal_conv1d_qkv, conv_call() | transposed | forks),
        "chunk-snapshots": (ops.chunk_gated_delta_rule, delta_tokens(20) | apart),
        "update": (ops.gated_delta_rule_update, update_call((2, 1)) | verify),
        "quant": (ops.fused_transpose_split_quant, quant_call()),
        "quant-tensor-counts": (ops.fused_transpose_split_quant, quant_call() | counts),
        "attention": (ops.causal_attention, paged_call()),
        "sparse": (ops.sparse_attention, attention_call()),
        "topk": (ops.index_topk, topk_call()),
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


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_the_right_part_of_a_larger_pool(dynamic):
    def layer(conv_pools, pools, bytes_, scales, n):
        out = [bytes_[n, 1:].view(40, 128)], [scales[n : n + 1]]
        return (
            ops.causal_conv1d_qkv(**conv | {"conv_states": conv_pools[n].mT}),
            ops.chunk_gated_delta_rule(**delta | {"states": pools[1:5, 0]})[0],
            ops.gated_delta_rule_update(**decode | {"states": pools[:4, n]}),
            ops.fused_transpose_split_quant(**quant, out=out)[1],
        )

    def run(function, n):
        # The inputs are views with offsets of their own, which change between calls.
        copies = [t.clone() for t in wholes]
        results = function(*(t[n : n + 6] for t in copies), n)
        return results, [t.float() for t in copies]

    conv, delta, decode, quant = conv_call(), chunk_call(), update_call(), quant_call((128,))
    wholes = (
        torch.randn(9, 4, 3, 128),
        torch.randn(9, 4, 4, 32, 48),
        torch.zeros(9, 40 * 128 + 1).to(torch.float8_e4m3fn),
        torch.zeros(9, 40),
    )
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    for n in (2, 3) if dynamic else (2,):
        torch.testing.assert_close(run(compiled, n), run(layer, n), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_changing_counts_share_a_graph(backend):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    quantise = ops.fused_transpose_split_quant
    compiled = torch.compile(quantise, fullgraph=True, backend=counter)
    for counts in ((256, 384, 0), (384, 0, 384), (0, 128, 128), (128, 256, 0), (0, 0, 384)):
        assert outcome(compiled, call := quant_call(counts)) == outcome(quantise, call)
    assert counter.frame_count == 2


def test_a_stale_pool_is_noticed_by_autograd():
    call, weight = update_call(), torch.ones((), requires_grad=True)
    loss = (call["states"] * weight).sum()
    ops.gated_delta_rule_update(**call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["conv-stateless", "chunk", "quant"])
def test_a_call_without_a_pool_is_functional(name):
    # torch lets only such an operator have an autograd rule.
    function, call = calls()[name]
    with Recorder() as recorder:
        function(**call)
    (operator,) = [operator for operator, _ in recorder.seen if operator.namespace == "prefillkit"]
    assert torch._library.utils.is_functional_schema(operator._schema)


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
