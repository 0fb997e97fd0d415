"""The autograd rules. The gate's cases check the kernels' values."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ci.gates.accuracy import run_cases
from ci.gates.cases import all_cases
from prefillkit import ops
from prefillkit.ops.causal_attention import backward as attention_backward
from prefillkit.ops.conv1d_qkv import backward as conv_backward
from prefillkit.ops.gated_delta import backward as delta_backward
from prefillkit.ops.gated_norm import backward as norm_backward
from prefillkit.ops.gated_norm import gated_norm, reference
from prefillkit.ops.runtime.gating.backward_trial import gradients_of
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch.gradients import second_derivatives
from tests.ops.inputs import chunk_call, conv_call, update_call
from tests.ops.test_c_abi import Altered, Measuring
from tests.ops.test_properties import WILD
from tests.ops.test_torch_library import Recorder

CASES = [case for case in all_cases() if case.name.startswith("gradients/") and not case.large]
ENTRIES = {"chunk": delta_backward.ENTRY, "conv": conv_backward.ENTRY, "norm": norm_backward.ENTRY}
ENTRIES["attention"] = attention_backward.ENTRY


def call(name, tokens=40):
    """A function, its arguments, and gradients for its results."""
    torch.manual_seed(0)
    bounds = torch.tensor([0, 3, 3, tokens - 2])
    if name == "norm":
        function = gated_norm
        x, gate = torch.randn(2, 16 * tokens, 24)
        arguments = {"x": x, "weight": torch.randn(24), "gate": gate}
        arguments |= {"eps": 1e-6, "weight_offset": 1.0}
    elif name == "attention":
        function = ops.causal_attention
        shapes = {"q": (1, tokens, 4, 16)} | dict.fromkeys("kv", (1, tokens, 2, 16))
        shapes |= dict.fromkeys(("prefix_k", "prefix_v"), (5, 2, 16))
        arguments = {n: torch.randn(shape) for n, shape in shapes.items()}
        arguments |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    elif name == "conv":
        function = partial(ops.causal_conv1d_qkv, q_dim=16, k_dim=16, v_dim=32, head_dim=8)
        shapes = {"x": (tokens, 64), "weight": (64, 4), "bias": (64,), "initial_states": (3, 64, 3)}
        arguments = {n: torch.randn(shape) for n, shape in shapes.items()} | {"cu_seqlens": bounds}
    else:
        flags = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
        function = partial(
            ops.chunk_gated_delta_rule, output_final_state=True, **dict.fromkeys(flags, True)
        )
        shapes = dict.fromkeys("qk", (1, tokens, 2, 8)) | {"v": (1, tokens, 4, 16)}
        shapes |= dict.fromkeys(("g", "beta"), (1, tokens, 4)) | {"initial_state": (3, 4, 8, 16)}
        shapes |= dict.fromkeys(("A_log", "dt_bias"), (4,))
        arguments = {n: torch.randn(shape) for n, shape in shapes.items()} | {"cu_seqlens": bounds}
    results = function(**arguments)
    results = results if isinstance(results, tuple) else [results]
    return function, arguments, [torch.randn_like(t) for t in results]


def first_result(function, arguments):
    result = function(**arguments)
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_plain_torch_serves_a_backend_without_the_kernel(case, targets, monkeypatch):
    monkeypatch.setattr(ENTRIES[case.name.split("/")[1]], "name", "pk_absent")
    with torch.autocast("cpu", torch.bfloat16):
        (result,) = run_cases([case], targets[:1])
    assert result.status == "passed", result


@pytest.mark.parametrize("name", ENTRIES)
def test_the_cases_catch_a_gradient_that_is_a_little_off(name, targets, monkeypatch):
    kind, launch = type(ENTRIES[name]), type(ENTRIES[name]).__call__

    def faulty(entry, device, **fields):
        launch(entry, device, **fields)
        if entry is ENTRIES[name]:
            fields[{"chunk": "grad_g", "attention": "grad_k"}.get(name, "grad_weight")].mul_(1.001)

    monkeypatch.setattr(kind, "__call__", faulty)
    case = next(c for c in CASES if c.name.startswith(f"gradients/{name}/") and "fp32" in c.name)
    assert [result.status for result in run_cases([case], targets[:1])] == ["failed"]


@pytest.mark.parametrize("name", ENTRIES)
def test_same_bits_at_any_thread_count(name, target):
    function, arguments, weights = call(name, 1100)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            with target.running():
                found.append(gradients_of(function, arguments, weights))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["chunk", "conv", "norm"])
def test_only_the_inputs_are_saved_and_repeated_calls_keep_their_graph(name):
    function, arguments, weights = call(name)
    inputs = {t.untyped_storage() for t in arguments.values() if torch.is_tensor(t)}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = [gradients_of(function, arguments, weights) for _ in range(4)]
    assert {t.untyped_storage() for t in saved} == inputs
    torch.testing.assert_close(found[3], found[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["chunk", "conv"])
def test_no_gradient_crosses_between_sequences(name, target):
    function, arguments, weights = call(name)
    tokens = (slice(None),) * (name == "chunk") + (slice(3),)
    for weight in weights[: 1 if name == "chunk" else 3]:
        weight[tokens] = 0
    with target.running():
        found = gradients_of(function, arguments, weights[:1] if name == "chunk" else weights)
    for each in ("q", "k", "v", "g", "beta") if name == "chunk" else "x":
        assert found[each].any()
        assert not found[each][tokens].any()


@pytest.mark.parametrize("name", ["chunk", "conv"])
@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("sequences", [0, 3])
def test_calls_without_tokens(name, plain, sequences, monkeypatch):
    function, arguments, weights = call(name)
    if plain:
        monkeypatch.setattr(ENTRIES[name], "name", "pk_absent")
    state = "initial_state" if name == "chunk" else "initial_states"
    arguments |= {"cu_seqlens": [0] * (sequences + 1), state: arguments[state][:sequences]}
    if name == "chunk":
        weights[1] = weights[1][:sequences]
    found = gradients_of(function, arguments, weights)
    if name == "chunk":
        assert torch.equal(found.pop(state), weights[1])
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("name", ENTRIES)
def test_opcheck(name):
    made = call(name)
    with Recorder() as recorder:
        gradients_of(*made)
    _, (operator, args) = [seen for seen in recorder.seen if seen[0].namespace == "prefillkit"]
    args = [t.detach() if torch.is_tensor(t) else t for t in args]
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.nightly)],
)
def test_compiles_as_one_graph(name, backend, dynamic):
    function, arguments, weights = call(name)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda **named: function(**named), fullgraph=True, dynamic=dynamic, backend=backend
    )
    expected = gradients_of(function, arguments, weights)
    torch.testing.assert_close(gradients_of(compiled, arguments, weights), expected, rtol=0, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
def test_one_tensor_as_two_inputs(compiles):
    def twice(norm, x):
        return norm(x, None, x, 0.0, 0.0)

    ours = partial(twice, gated_norm)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    arguments, weights = {"x": torch.randn(3, 8)}, [torch.randn(3, 8)]
    expected = gradients_of(partial(twice, reference.gated_norm), arguments, weights)
    torch.testing.assert_close(gradients_of(ours, arguments, weights), expected)


@pytest.mark.parametrize("name", ENTRIES)
def test_a_second_derivative_is_refused_unless_it_was_allowed(name):
    function, arguments, weights = call(name, 12)
    first = "x" if "x" in arguments else "k"

    def gradient(at, **options):
        out = first_result(function, arguments | {first: at.requires_grad_()})
        return torch.autograd.grad(out, at, weights[0], **options)[0]

    point, direction = arguments[first].clone(), torch.randn_like(arguments[first])
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient(point, create_graph=True)
    with second_derivatives():
        (curvature,) = torch.autograd.grad(gradient(point, create_graph=True), point, direction)
    ahead, behind = (gradient(point.detach() + step * direction) for step in (1e-3, -1e-3))
    assert (curvature - (ahead - behind) / 2e-3).norm() < 1e-2 * curvature.norm()


@pytest.mark.parametrize(
    ("function", "arguments", "name"),
    [
        (ops.causal_conv1d_qkv, conv_call(), "x"),
        (ops.causal_conv1d_qkv, conv_call(), "conv_states"),
        (ops.chunk_gated_delta_rule, chunk_call(), "beta"),
        (ops.chunk_gated_delta_rule, chunk_call(), "states"),
        (ops.gated_delta_rule_update, update_call(), "v"),
    ],
)
def test_a_pool_refuses_gradients_and_names_the_way(function, arguments, name):
    with pytest.raises(ValueError, match=f"{name} requires grad.*pass initial_state"):
        function(**arguments | {name: arguments[name].detach().requires_grad_()})


def test_an_input_changed_since_the_forward_pass_is_noticed():
    function, arguments, _ = call("conv")
    arguments["weight"].requires_grad_()
    q = first_result(function, arguments)
    arguments["cu_seqlens"][1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.sum().backward()


def test_torch_func_is_refused_by_name():
    with pytest.raises(ValueError, match=r"gated_norm does not run under torch\.func"):
        torch.func.grad(lambda x: gated_norm(x, None, x, 0.0, 0.0).sum())(torch.ones(4))


def test_initial_states_are_only_read_and_equal_a_pool():
    function, arguments, _ = call("conv")
    history = arguments.pop("initial_states")
    kept, pool = history.clone(), history.clone()
    expected = function(**arguments, conv_states=pool, has_initial_state=True)
    for _ in range(3):
        torch.testing.assert_close(function(**arguments, initial_states=history), expected)
    assert torch.equal(history, kept)
    with pytest.raises(ValueError, match="both given"):
        function(**arguments, initial_states=history, conv_states=pool)


@pytest.mark.parametrize("name", ["chunk", "conv"])
@given(bounds=st.lists(WILD, min_size=4, max_size=4))
def test_unchecked_bounds_stay_in_bounds(target, name, bounds):
    """As a C caller may pass them. The sanitizer session sees stray accesses."""
    function, arguments, weights = call(name, 12)
    with route_cpu_tensors(target.backend, as_device=True):
        found = gradients_of(function, arguments | {"cu_seqlens": bounds}, weights)
    assert found["A_log" if name == "chunk" else "weight"].isfinite().all()


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("attention", "grad_prefix_v"),
        ("chunk", "grad_A_log"),
        ("conv", "grad_bias"),
        ("norm", "grad_gate"),
    ],
)
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda tensor: setattr(tensor, "dtype", 0), "must be present exactly when"),
        (lambda tensor: setattr(tensor, "data", None), "is null"),
        (lambda tensor: tensor.shape.__setitem__(0, 1), "has size 1 on axis 0"),
    ],
)
def test_a_bad_c_call_gets_a_message(name, field, alter, message):
    backend = Altered(lambda args, _: alter(getattr(args, field)) if hasattr(args, field) else None)
    with route_cpu_tensors(backend), pytest.raises(ValueError, match=f"{field} {message}"):
        gradients_of(*call(name))


def test_the_delta_rules_scratch_grows_with_the_root_of_the_tokens(target):
    backend, sizes = Measuring(target.backend.isa, target.backend.path), []
    for tokens in (2**16, 2**20):
        q = torch.zeros(128, dtype=torch.bfloat16).expand(1, tokens, 1, 128).requires_grad_()
        with route_cpu_tensors(backend):
            out = ops.chunk_gated_delta_rule(q, q, q, q[..., 0].detach(), q[..., 0].detach())[0]
            with torch.no_grad():
                out.grad_fn.apply(q, torch.empty(0))
        sizes.append(backend.bytes)
    assert 2**20 < sizes[0] < q.nbytes / 16 and sizes[1] < 4.5 * sizes[0]
