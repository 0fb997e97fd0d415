"""The values of the routes that only an accelerator takes, on CPU tensors that act as its own.

tests/ci/test_counts.py counts their work.
"""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from prefillkit import compat, forward_branches
from prefillkit.models import libraries
from prefillkit.models.linear import stacks
from prefillkit.models.linear.experts import WholeExperts
from prefillkit.models.linear.packed import FP4, FP8, Format, PackedLinear
from prefillkit.ops.linear import reference
from tests.models.accelerator import FORWARD, GPU, IN_TRITON, NPU, installed_libraries, on
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients, logits
from tests.models.tiny import assert_close, ids, needs_deepseek, patched

COLUMNS = torch.arange(40)
BATCHES = {
    "plain": {},
    "padded": {"attention_mask": (torch.tensor([[0], [9]]) <= COLUMNS) & (COLUMNS < 37)},
    "with gaps": {"attention_mask": (COLUMNS % 7 != 3).expand(2, -1)},
    "packed": {"position_ids": (COLUMNS % 23)[None], "use_cache": False},
}


@pytest.fixture
def calls():
    with installed_libraries() as seen:
        yield seen


def trained(model, **batch):
    weights = batch.get("attention_mask", torch.ones(2, 40))[..., None]
    scores = logits(model, ids(2, 40), **batch).log_softmax(2).gather(2, ids(2, 40, 1, seed=2))
    return gradients(model, (scores * weights).mean())


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("has_libraries", [True, False])
def test_training_runs_the_libraries_and_the_stock_norms(batch, has_libraries, request):
    seen = request.getfixturevalue("calls") if has_libraries else []
    model = patched().train()
    expected = trained(model, **BATCHES[batch])
    with on(GPU) as device:
        assert_same_gradients(trained(model, **BATCHES[batch]), expected)
    assert device.ran == (set() if has_libraries else {"gated_delta_chunk"})
    assert set(seen) == ({"fla", "causal-conv1d"} if has_libraries else set())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_recomputes_what_it_first_ran(reentrant, calls):
    model = patched("Qwen3_5Moe").train()
    with on(GPU) as device:
        expected = trained(model, use_cache=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.testing.assert_close(trained(model, use_cache=False), expected, rtol=0, atol=0)
    assert not device.ran


def test_gradients_flow_through_branches_and_through_a_cache(calls):
    def loss(model):
        cache, tokens = transformers.DynamicCache(config=model.config), ids(1, 30)
        parts = [logits(model, part, cache) for part in tokens.split([20, 9, 1], 1)]
        parts += forward_branches(model, tokens[0], [ids(5), ids(2, seed=2)])
        return sum(part.square().mean() for part in parts)

    model = patched("OlmoHybrid")
    expected = gradients(model, loss(model))
    with on(GPU) as device:
        assert_same_gradients(gradients(model, loss(model)), expected)
    assert calls and not device.ran


def test_compat_trains_on_the_libraries(calls):
    torch.manual_seed(0)
    shapes = (1, 9, 2, 8), (1, 9, 2, 8), (1, 9, 4, 16), (1, 9, 4), (1, 9, 4), (2, 4, 16, 8), (4,)
    *tokens, state, rate = inputs = [torch.randn(each, requires_grad=True) for each in shapes]
    options = {"initial_state": state, "output_final_state": True, "state_v_first": True}
    options |= {"use_gate_in_kernel": True, "A_log": rate, "use_beta_sigmoid_in_kernel": True}
    options |= {"use_qk_l2norm_in_kernel": True, "cu_seqlens": [0, 4, 7]}

    def results():
        heads, final = compat.chunk_gated_delta_rule(*tokens, **options)
        mixed = compat.causal_conv1d_fn(heads.flatten(2).mT, rate.expand(64, 4), activation="silu")
        return final, torch.autograd.grad(mixed.square().sum() + final.sum(), inputs)

    expected = results()
    with on(GPU) as device:
        assert_close(results(), expected)
    assert calls == ["fla", "causal-conv1d"] and not device.ran


@pytest.mark.parametrize(
    ("triton", "major", "is_used"), [("3.6.0", 9, False), ("3.7.1", 9, True), ("3.6.0", 8, True)]
)
def test_a_miscompiled_backward_pass_is_not_used(triton, major, is_used, monkeypatch, recwarn):
    library = SimpleNamespace(__version__=triton, chunk_gated_delta_rule=print)
    monkeypatch.setattr(libraries, "_imported", lambda _: library)
    monkeypatch.setattr(libraries, "find_spec", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert (libraries.trainable_rule_on(torch.device("cuda")) is print) == is_used
    assert len(recwarn) == (not is_used)


@pytest.mark.parametrize("numbers", [[0, 2], [0, 1]])
def test_a_library_that_misnumbers_empty_sequences_is_found_out(numbers, monkeypatch):
    library = SimpleNamespace(prepare_chunk_indices=lambda *_: torch.tensor([numbers, [0, 0]]).T)
    monkeypatch.setattr(libraries, "_imported", lambda _: library)
    assert libraries._takes_empty_sequences.__wrapped__() == (numbers == [0, 2])


def test_a_library_that_is_broken_or_is_compat_itself_is_not_used(monkeypatch):
    assert libraries._imported("a_library_that_is_not_there") is None
    monkeypatch.setattr(libraries, "_imported", lambda _: compat)
    assert libraries.delta_rule_on(torch.device("cuda")) is None


@torch.no_grad()
def served(model, mask, lengths):
    cache, parts, end = transformers.DynamicCache(config=model.config), [], 0
    for tokens in ids(*mask.shape).split(lengths, 1):
        start, end = end, end + tokens.shape[1]
        found = logits(model, tokens, cache, attention_mask=mask[:, :end])
        parts.append(found * mask[:, start:end, None])
    return parts


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3Next"])
def test_padding_in_prompts_and_in_steps(family):
    mask = torch.ones(3, 24, dtype=torch.bool)
    mask[0, :5] = mask[1, 2:12] = mask[1, 21] = mask[2, 10:14] = mask[2, 22] = False
    model, lengths = patched(family), [12, 8, 1, 1, 1, 1]
    expected = served(model, mask, lengths)
    with on(GPU) as device:
        assert_close(served(model, mask, lengths), expected)
    assert device.ran == FORWARD


@needs_deepseek
@pytest.mark.parametrize("kernels", [GPU, NPU], ids=["gpu", "npu"])
def test_deepseek(kernels, monkeypatch):
    for name, size in {"_DEVICE_TILE_TOKENS": 50, "DEVICE_PRODUCTS": 4000}.items():
        monkeypatch.setattr(f"prefillkit.models.deepseek_v4.selection.{name}", size)
    monkeypatch.setattr("prefillkit.models.deepseek_v4.weighing._BLOCK", 6)
    model, mask = patched("DeepseekV4"), torch.arange(62) >= torch.tensor([[0], [13]])

    def results():
        with torch.no_grad():
            branches = forward_branches(model.eval(), ids(30), [ids(9), ids(3, seed=2)])
        return branches, served(model, mask, [41, 19, 1, 1])

    expected = results(), trained(model.train(), **BATCHES["packed"])
    with on(kernels) as device:
        assert_close(results(), expected[0])
        assert device.ran == kernels & {"gated_norm", "sparse_attention", *IN_TRITON} - {
            *("linear", "routed_experts")
        }
        device.ran.clear()
        assert_same_gradients(trained(model.train(), **BATCHES["packed"]), expected[1])
    assert device.ran == kernels & {"sparse_attention", "index_topk"}


@needs_deepseek
def test_a_device_map_that_offloads_nothing_keeps_the_kernels():
    from accelerate import dispatch_model

    model, mask = patched("DeepseekV4"), torch.ones(1, 40, dtype=torch.bool)
    expected = served(model, mask, [40])
    dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, main_device="cpu", force_hooks=True)
    assert hasattr(model.model.layers[0].attn_hc, "_hf_hook")
    with on(GPU) as device:
        assert_close(served(model, mask, [40]), expected)
    assert device.ran >= {"index_topk", "hyper_collapse", "gated_norm"}


@needs_deepseek
def test_a_gap_in_a_step_is_still_refused():
    model, mask = patched("DeepseekV4"), torch.ones(1, 12, dtype=torch.bool)
    mask[0, 9] = False
    with on(GPU):
        with pytest.raises(ValueError, match="padding between"):
            served(model, mask, [10, 1, 1])
        # This one is the device's to find.
        with pytest.raises(RuntimeError, match="padding between"):
            served(model, mask, [9, 1, 1, 1])


class WithoutFp8(TorchDispatchMode):
    """Atlas A2 and A3 can hold such bytes, and do nothing with them."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = (each for each in args if isinstance(each, torch.Tensor))
        if not op.is_view and any(t.is_floating_point() and t.itemsize == 1 for t in tensors):
            raise RuntimeError(f"{op} has no kernel for FP8 or E8M0")
        return op(*args, **kwargs or {})


def filled(module):
    torch.manual_seed(0)
    for layer in module.to_empty(device="cpu").modules():
        if isinstance(layer, PackedLinear):
            layer.codes.random_(256).masked_fill_(layer.codes % 128 == 127, 0)
            scales, power = layer.operands()[1], 9 if layer.format.codes == FP8 else 3
            if scales.itemsize == 1:
                scales.random_(125 - power, 128 - power)
            else:
                scales.uniform_(0, 2.0**-power)
    return module


FORMATS = [
    Format(codes, scales, reference.BLOCKS[codes])
    for codes, scales in ((FP4, torch.uint8), (FP8, torch.uint8), (FP8, torch.float32))
]


@pytest.fixture
def tables():
    """The host makes them, and it has the casts."""
    for format in FORMATS:
        layer = filled(PackedLinear((2, 32), format))
        for dtype in (torch.bfloat16, torch.float32):
            reference.unpack(*layer.operands()[:2], dtype)


def test_the_tables_hold_every_byte():
    every, one = torch.arange(256, dtype=torch.uint8), torch.ones(1, 2)
    for dtype in (torch.bfloat16, torch.float32):
        codes = every.view(FP8)[None]
        torch.testing.assert_close(
            reference.unpack(codes, one, dtype), codes.to(dtype), equal_nan=True, rtol=0, atol=0
        )
        ones = torch.full((256, 16), 0x22, dtype=torch.uint8)
        found = reference.unpack(ones, every[:, None], dtype)[:, 0]
        torch.testing.assert_close(
            found, every.view(torch.float8_e8m0fnu).to(dtype), equal_nan=True, rtol=0, atol=0
        )
    with WithoutFp8(), pytest.raises(RuntimeError, match="no kernel"):
        codes.float()


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_linear_needs_no_cast_from_fp8(format, groups, dtype, tables):
    layer = filled(PackedLinear((256, 160), format, groups))
    x = torch.randn(3, 2, 160).to(dtype)
    expected = layer(x)
    with on(NPU), WithoutFp8():
        found = layer(x)
    assert (
        found.dtype == dtype
        and (found - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm() + 1e-4
    )


@pytest.mark.parametrize("format", FORMATS[::2], ids=str)
@pytest.mark.parametrize("numbers", [range(4), range(1, 4, 2)], ids=["all", "a rank's"])
@pytest.mark.parametrize(("kernels", "tokens"), [(GPU, 30), (NPU, 3), (NPU, 30)])
def test_packed_experts(format, numbers, kernels, tokens, tables):
    stacked = SimpleNamespace(
        num_experts=4, act_fn=nn.SiLU(), limit=2.0, down_proj=torch.empty(4, 64, 32)
    )
    experts = filled(WholeExperts(stacked, numbers, lambda _: format))
    routes = torch.randn(tokens, 64), torch.randint(5, (tokens, 2)), torch.rand(tokens, 2)
    size = len(pickle.dumps(experts))
    expected, before = experts(*routes), copy.deepcopy(experts.state_dict())
    with on(kernels) as device, WithoutFp8() if kernels is NPU else torch.no_grad():
        assert_close(experts(*routes), expected)
    assert device.ran == kernels & {"routed_experts"}
    torch.testing.assert_close(experts.state_dict(), before, rtol=0, atol=0)
    assert len(pickle.dumps(experts)) < 1.1 * size


def test_stacked_experts_notice_new_weights_and_hooks():
    stacked = SimpleNamespace(num_experts=2, act_fn=nn.SiLU(), down_proj=torch.empty(2, 64, 32))
    experts = filled(WholeExperts(stacked, range(2), lambda _: FORMATS[0]))
    routes, down = (
        (torch.randn(1, 64), torch.tensor([[1]]), torch.ones(1, 1)),
        experts.get_submodule("1.w2"),
    )
    with on(GPU):
        first = experts(*routes)
        down.scales = down.scales + 1
        assert_close(experts(*routes), 2 * first)
        hook = down.register_forward_hook(lambda *call: -call[2])
        assert_close(experts(*routes), -2 * first)
    hook.remove()


def test_experts_that_were_loaded_into_stacks_do_not_move():
    stacked = SimpleNamespace(num_experts=2, act_fn=nn.SiLU(), down_proj=torch.empty(2, 64, 32))
    experts = WholeExperts(stacked, range(2), lambda _: FORMATS[0])
    rooms = dict(stacks.rooms_for(experts.stackable(), torch.device("cpu")))
    state = {
        name: rooms[empty].zero_() for name, empty in experts.state_dict(keep_vars=True).items()
    }
    experts.load_state_dict(state, assign=True)
    with on(GPU):
        experts(torch.randn(1, 64), torch.tensor([[1]]), torch.ones(1, 1))
    assert all(
        each.data_ptr() == state[name].data_ptr() for name, each in experts.state_dict().items()
    )
