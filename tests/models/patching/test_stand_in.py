"""A patched model beside other libraries, which change it before `patch` or after."""

import copy
import inspect
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from types import MethodType

import kernels
import peft
import pytest
import torch
import transformers
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from torch import nn

import prefillkit
from prefillkit.models.linear import dense
from tests.models import tiny
from tests.models.qwen3_5.tiny import (
    CLOSE,
    LAYOUTS,
    assert_runs,
    build,
    ids,
    kernel_calls,
    logits,
    pair,
)
from tests.models.qwen3_5.tiny import no_grad as no_grad

#: A module of each kind that gets a stand-in.
KINDS = [
    "model.layers.0.linear_attn",
    "model.layers.0.linear_attn.norm",
    "model.layers.0.mlp",
    "model.layers.1.self_attn",
    "model.norm",
    "lm_head",
]
pytestmark = pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")


def halved(output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


def wrap_instance(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: halved(inner(*args, **kwargs))


def wrap_function(module):
    inner = module.forward.__func__

    @wraps(inner)
    def forward(self, *args, **kwargs):
        return halved(inner.__get__(self)(*args, **kwargs))

    module.forward = MethodType(forward, module)


def swap_class(module):
    cls = type(module)
    forward = wraps(cls.forward)(lambda *args, **kwargs: halved(cls.forward(*args, **kwargs)))
    module.__class__ = type(cls.__name__, (cls,), {"forward": forward})


@pytest.mark.parametrize("change", [wrap_instance, wrap_function, swap_class])
@pytest.mark.parametrize("patch_first", [False, True])
def test_another_librarys_forward_runs_and_outlasts_unpatch(change, patch_first, monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (torch.float32,))
    stock, model = build(), prefillkit.patch(build()) if patch_first else build()
    for name in KINDS:
        change(stock.get_submodule(name))
        change(model.get_submodule(name))
    expected = logits(stock, ids(1, 20))
    # A wrapper around a stand-in still reaches it.
    wraps_ours = patch_first and change is not swap_class
    assert_runs(prefillkit.patch(model), expected, 4 if wraps_ours else 2)
    assert_runs(prefillkit.unpatch(model), expected, 0)
    assert torch.equal(logits(model, ids(1, 20)), expected)


def test_a_layer_left_unfused_is_named():
    model = build()
    wrap_instance(model.model.layers[2].linear_attn)
    with pytest.warns(UserWarning, match=r"forward: model\.layers\.2\.linear_attn$"):
        prefillkit.patch(model)


def test_a_forward_still_looks_like_a_method():
    stock, patched = pair()
    for name in [*KINDS, "model", ""]:
        theirs, ours = (model.get_submodule(name) for model in (stock, patched))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
        assert inspect.signature(ours.forward.__func__) == inspect.signature(
            theirs.forward.__func__
        )
        assert (ours.forward.__name__, ours.forward.__self__) == ("forward", ours)


def test_packed_weights():
    class Packed(nn.Linear):
        def forward(self, x):
            return x @ self.codes.T.float() / 100

    model = build()
    for index, name in ((0, "in_proj_qkv"), (2, "out_proj")):
        layer = getattr(model.model.layers[index].linear_attn, name)
        layer.codes = (layer.weight * 100).round().to(torch.int8)
        del layer.weight
        if index:
            layer.__class__ = Packed
        else:
            layer.forward = partial(Packed.forward, layer)
    expected = logits(model, ids(1, 20))
    assert_runs(prefillkit.patch(model), expected)


@pytest.mark.parametrize("patch_first", [False, True])
def test_adapters(patch_first):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(build(), copy.deepcopy(config)).eval()
    model = peft.get_peft_model(
        prefillkit.patch(build()) if patch_first else build(), config
    ).eval()
    if not patch_first:
        prefillkit.patch(model)
    expected = logits(stock, ids(1, 20))
    assert_runs(model, expected)
    with model.disable_adapter():
        assert_runs(model, logits(build(), ids(1, 20)))
    # Each row has its own adapter, so the projections must see a packed batch's rows.
    names, numbers = ["default", "__base__"], torch.tensor([[0] * 4 + [1] * 5] * 2)
    alone = [logits(stock, x, adapter_names=names) for x in ids(2, 9).split([4, 5], 1)]
    packed = logits(model, ids(2, 9), adapter_names=names, seq_idx=numbers)
    torch.testing.assert_close(packed, torch.cat(alone, 1), **CLOSE)
    assert_runs(model.merge_and_unload(), expected)


def test_a_pickled_layer_runs_on_its_own_weights():
    layer, stored = prefillkit.patch(build()).model.layers[0].linear_attn, io.BytesIO()
    torch.save(layer, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    loaded.out_proj.weight.zero_()
    hidden = torch.randn(1, 5, 64)
    assert layer(hidden).any() and not loaded(hidden).any()


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloaded_weights(patch_first):
    stock = build()
    model = cpu_offload(prefillkit.patch(build()) if patch_first else build(), torch.device("cpu"))
    expected = stock(ids(1, 9)).logits
    for change, calls in ((prefillkit.patch, 4), (prefillkit.unpatch, 0)):
        change(model)
        assert (
            kernel_calls(
                lambda: torch.testing.assert_close(model(ids(1, 9)).logits, expected, **CLOSE)
            )
            == calls
        )


def test_removing_the_offloading_hooks_keeps_the_patch():
    model = prefillkit.patch(cpu_offload(build(), torch.device("cpu")))
    remove_hook_from_module(model, recurse=True)
    expected = logits(build(), ids(1, 20))
    assert_runs(model, expected)
    assert_runs(prefillkit.unpatch(model), expected, 0)


def kernelize(model):
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")


@pytest.mark.parametrize("family", LAYOUTS)
def test_kernelize_without_a_kernel_keeps_the_patch(family):
    expected, model = logits(build(family), ids(1, 20)), prefillkit.patch(kernelize(build(family)))
    forwards = [vars(module).get("forward") for module in model.modules()]
    assert_runs(kernelize(model), expected)
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    assert_runs(prefillkit.unpatch(kernelize(model)), expected, 0)


def test_a_kernel_that_keeps_the_convolutions_state_is_not_bypassed():
    model = prefillkit.patch(build())
    mixer = model.model.layers[0].linear_attn
    if (step := vars(mixer).get("_kernel_funcs", {}).get("causal_conv1d_forward")) is None:
        pytest.skip("this transformers has no such step")
    step.forward = MethodType(lambda self, conv, x, *args, **kwargs: x * 0, step)
    assert not mixer(torch.randn(1, 5, 64)).any()


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_independent(duplicate):
    expected, model = logits(build(), ids(1, 20)), prefillkit.patch(build())
    first, second = duplicate(model), duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert_runs(prefillkit.unpatch(first), expected, 0)
    assert_runs(second, expected)


@pytest.mark.parametrize("family", tiny.BOTH)
def test_a_pickle_names_nothing_private_and_stays_strict(family):
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    model = Reader(io.BytesIO(pickle.dumps(tiny.patched(family)))).load()
    assert {name for name in names if "prefillkit" in name} == {"prefillkit.restore_forward"}
    with pytest.raises(prefillkit.FallbackError):
        model(ids(1, 5), novelty=1)


def test_threads_can_share_a_model(monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (torch.bfloat16,))
    model = prefillkit.patch(build("Qwen3_5Moe")).bfloat16()

    @torch.no_grad()
    def serve(length):
        cache = transformers.DynamicCache(config=model.config)
        return [logits(model, x, cache) for x in ids(1, length + 2).split([length, 1, 1], 1)]

    expected, barrier = [serve(length) for length in (20, 33)], threading.Barrier(2, timeout=60)

    def meet(*_):
        barrier.wait()

    # Both are inside every layer at once.
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(serve, (20, 33))), expected, rtol=0, atol=0)
