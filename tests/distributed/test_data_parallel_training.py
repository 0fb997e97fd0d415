"""A patched model under DDP and FSDP: two ranks get the gradients of the stock model's batch."""

from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import prefillkit
from tests.models import tiny
from tests.models.qwen3_5.tiny import assert_same_gradients, build, gradients, ids, kernel_calls
from tests.models.tiny import fused_calls

PERIODS = 300, 70


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def first_fsdp(model):
    layers = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(
        model, auto_wrap_policy=layers, device_id=torch.device("cpu"), use_orig_params=True
    )


def whole_gradients(model):
    if isinstance(model, FullyShardedDataParallel):
        with model.summon_full_params(model, with_grads=True):
            return [parameter.grad.clone() for parameter in model.parameters()]
    found = (parameter.grad for parameter in model.parameters())
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]


def two_steps(wrap, patch_first, checkpoints):
    model = build().train()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = wrap(prefillkit.patch(model)) if patch_first else prefillkit.patch(wrap(model))
    tokens = ids(2, 20)[dist.get_rank(), None]

    def step():
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    step()
    return kernel_calls(step), whole_gradients(model)


@pytest.mark.parametrize("wrap", [ddp, fsdp, first_fsdp])
@pytest.mark.parametrize(("patch_first", "checkpoints"), [(True, False), (False, True)])
def test_two_ranks_get_the_gradients_of_the_whole_batch(world, wrap, patch_first, checkpoints):
    stock = build().train()
    expected = gradients(stock, stock(ids(2, 20), labels=ids(2, 20)).loss)
    for calls, found in world(2).run(two_steps, wrap, patch_first, checkpoints):
        assert calls >= 8
        assert_same_gradients(dict(zip(expected, found, strict=True)), expected)


def with_small_units(family, patch_first):
    """Each unit gets a class of its own. The ranks' rows hold different numbers of sequences."""
    model, mesh = tiny.build(family).train(), init_device_mesh("cpu", (2,))
    model = prefillkit.patch(model, strict=True) if patch_first else model
    for layer in model.model.layers:
        mixer = getattr(layer, "linear_attn", None) or layer.self_attn
        for unit in (mixer, layer.mlp, layer.input_layernorm, layer):
            fully_shard(unit, mesh=mesh)
    for unit in (model.model, model):
        fully_shard(unit, mesh=mesh)
    model = model if patch_first else prefillkit.patch(model, strict=True)
    positions = torch.arange(300)[None] % PERIODS[dist.get_rank()]

    def step():
        model(tiny.ids(1, 300), position_ids=positions).logits.logsumexp(2).mean().backward()

    calls = fused_calls(step)
    trained = ((name, p.grad) for name, p in model.named_parameters() if p.grad is not None)
    return calls, {name: gradient.full_tensor() for name, gradient in trained}


@pytest.mark.parametrize("family", tiny.BOTH)
@pytest.mark.parametrize("patch_first", [True, False])
def test_layers_that_are_units_themselves_stay_fused(world, family, patch_first):
    stock = tiny.build(family).train()
    rows = torch.cat([tiny.alone(stock, tiny.ids(1, 300), period) for period in PERIODS])
    expected = gradients(stock, rows.logsumexp(2).mean())
    for calls, found in world(2).run(with_small_units, family, patch_first):
        assert calls >= 3
        assert_same_gradients({name: found[name] for name in expected}, expected)


def mixed_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    for layer in model.base_model.model.model.layers:
        shard(layer.mlp.down_proj)
        shard(layer)
    return shard(model)


def mixed_first_fsdp(model):
    # PEFT would also look for the vision block, which a text model lacks.
    with mock.patch.dict("os.environ", FSDP_TRANSFORMER_CLS_TO_WRAP="Qwen3_5DecoderLayer"):
        policy = peft.utils.other.fsdp_auto_wrap_policy(model)
    # Without the original parameters, frozen and trained ones cannot share a unit.
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=policy,
        device_id=torch.device("cpu"),
        # PEFT hands each adapter an input of its stored dtype, which is fp32.
        mixed_precision=MixedPrecision(torch.float16, cast_forward_inputs=True),
    )


def adapters_in_16_bits(wrap):
    results = []
    for prepare in (prefillkit.patch, prefillkit.unpatch):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = wrap(peft.get_peft_model(prepare(build(initializer_range=0.05)), config).train())
        tokens = ids(2, 20)[dist.get_rank(), None]
        for _ in range(2):
            model(tokens, labels=tokens).loss.backward()
        found = (p.grad for p in model.parameters() if p.requires_grad)
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in found)
        results.append(torch.cat([shard.flatten() for shard in shards]))
    return results


@pytest.mark.nightly
@pytest.mark.parametrize("wrap", [mixed_fsdp, mixed_first_fsdp])
def test_lora_accumulates_in_mixed_precision(world, wrap):
    for actual, expected in world(2).run(adapters_in_16_bits, wrap):
        assert (actual - expected).norm() < 2e-2 * expected.norm()
