"""A patched model's gradients, against the stock model's."""

import copy
import gc
import weakref
from collections import Counter
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn

import prefillkit
from prefillkit.models.linear import dense
from tests.models.qwen3_5.tiny import (
    FAMILIES,
    LAYOUTS,
    assert_same_gradients,
    build,
    gradients,
    ids,
    kernel_calls,
    logits,
    loss,
    pair,
    rolls_back,
)

LENGTHS = [25, 2, 40]


def backward_kernels(call):
    with torch.profiler.profile() as profile:
        call()
    names = (event.name.removeprefix("prefillkit::_") for event in profile.events())
    return Counter(name.removesuffix("_backward") for name in names if name.endswith("_backward"))


def with_lora(model, target_modules="all-linear", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("family", FAMILIES)
def test_full_fine_tuning(family):
    # transformers makes a cache unless it is told not to.
    stock, patched = (model.train() for model in pair(family))
    assert_same_gradients(gradients(patched), gradients(stock))


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_runs_on_the_backward_kernels(patch_first):
    model = with_lora(prefillkit.patch(build())) if patch_first else with_lora(build())
    model = model if patch_first else prefillkit.patch(model)
    assert_same_gradients(gradients(model), gradients(with_lora(build())))
    kernels = backward_kernels(lambda: gradients(model))
    # Four gates, and nine norms apart from rope less the first, before which nothing is trained.
    assert [kernels[name] for name in ("conv1d_qkv", "gated_delta", "gated_norm")] == [2, 2, 12]


@pytest.mark.parametrize("family", LAYOUTS)
def test_dropout_draws_what_it_draws_in_the_stock_model(family):
    models = (with_lora(m, r".*linear_attn\..*proj.*", lora_dropout=0.3) for m in pair(family))
    assert_same_gradients(*map(gradients, models))


def test_copies_of_modules_train_and_steps_reach_inference_and_the_merged_model():
    stock, patched = (
        with_lora(model, ["in_proj_a", "out_proj"], modules_to_save=["norm", "conv1d", "mlp"])
        for model in pair()
    )
    for model in (stock, patched):
        # From its third time, a call is replayed.
        for _ in range(3):
            gradients(model)
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            with torch.inference_mode():
                model.seen = logits(model, ids(1, 9))
    assert not torch.allclose(stock.seen, logits(with_lora(build()), ids(1, 9)), atol=0.1)
    for actual in (patched.seen, logits(patched.merge_and_unload(), ids(1, 9))):
        torch.testing.assert_close(actual, stock.seen, rtol=1e-3, atol=1e-3)


def guide_the_activation(mlp):
    mlp.act_fn.register_full_backward_hook(lambda _, inputs, __: (inputs[0].relu(),))


def round_in_a_hook(mlp):
    def hook(_, inputs):
        inputs[0].data.round_()

    mlp.down_proj.register_forward_pre_hook(hook)


def round_in_a_forward(mlp):
    def forward(x):
        x.data = x.data.round()
        return nn.functional.linear(x, mlp.down_proj.weight)

    mlp.down_proj.forward = forward


def iterate_at_each_read(mlp):
    torch.manual_seed(0)
    nn.utils.parametrizations.spectral_norm(mlp.down_proj.train())


@pytest.mark.parametrize(
    "change", [guide_the_activation, round_in_a_hook, round_in_a_forward, iterate_at_each_read]
)
def test_what_a_user_adds_to_an_mlp_shapes_its_gradients(change):
    mlps, hidden = [model.model.layers[0].mlp for model in pair()], torch.randn(20, 64)
    for mlp in mlps:
        change(mlp)
    assert_same_gradients(*(gradients(mlp, mlp(hidden).std()) for mlp in mlps))


def test_a_replica_of_data_parallel_runs_fused_on_its_own_weights(monkeypatch):
    def broadcast(tensors, *_, **__):
        return [[2 * tensor for tensor in tensors]]

    monkeypatch.setitem(
        nn.parallel.replicate.__globals__, "_broadcast_coalesced_reshape", broadcast
    )
    layers, hidden = [model.model.layers[0] for model in pair()], torch.randn(1, 20, 64)
    replicas = [nn.parallel.replicate(layer, [0])[0] for layer in layers]
    assert kernel_calls(lambda: replicas[1](hidden, None)) == 2
    outputs = [replica(hidden, None).std() for replica in replicas]
    assert_same_gradients(*map(gradients, layers, outputs))
    freed = weakref.ref(replicas[1].linear_attn)
    gc.disable()
    replicas.clear()
    survivor = freed()
    gc.enable()
    assert survivor is None


@pytest.mark.parametrize("name", ["A_log", "conv1d.weight", "norm.weight", "down_proj.weight"])
@pytest.mark.parametrize("pieces", [[9], [5, 3, 1]])
def test_any_one_kind_of_weight_can_be_trained_alone(name, pieces):
    stock, patched = pair()
    for model in (stock, patched):
        for each, parameter in model.named_parameters():
            parameter.requires_grad_(each.endswith(name))
    assert_same_gradients(
        gradients(patched, in_pieces(patched, pieces)), gradients(stock, in_pieces(stock, [9]))
    )


def in_pieces(model, pieces, prepare=lambda cache: None):
    prepare(cache := transformers.DynamicCache(config=model.config))
    outputs = [logits(model, x, cache) for x in ids(2, sum(pieces)).split(pieces, 1)]
    return torch.cat(outputs, 1).logsumexp(2).mean()


@pytest.mark.parametrize("family", LAYOUTS)
def test_gradients_flow_back_through_a_cache(family):
    stock, patched = pair(family)
    assert_same_gradients(
        gradients(patched, in_pieces(patched, [2, 1, 30, 1])),
        gradients(stock, in_pieces(stock, [34])),
    )


@rolls_back
def test_gradients_flow_back_through_a_cache_that_rolled_back():
    stock, patched = pair()
    cache = transformers.DynamicCache(config=patched.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for x in ids(2, 11).split([2, 9], 1):
        logits(patched, x, cache)
    cache.crop(-2)
    actual = logits(patched, ids(2, 11)[:, 9:], cache)
    expected = logits(stock, ids(2, 11))[:, 9:]
    assert_same_gradients(gradients(patched, actual.std()), gradients(stock, expected.std()))


def test_a_prompt_without_gradients_and_then_its_continuation_with_them():
    results = []
    for model in pair():
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            logits(model, ids(2, 9), cache)
        # The stock layer overwrites the state that its backward pass reads.
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            output = logits(model, ids(2, 5), cache)
        results.append(gradients(model, output.std()))
    assert_same_gradients(*results)


def test_a_batch_padded_on_either_side():
    mask = torch.stack([torch.arange(30) >= 13, torch.arange(30) < 4, torch.ones(30).bool()])
    labels = ids(3, 30).masked_fill(~(mask & mask.roll(1, 1)), -100)
    batch = {"input_ids": ids(3, 30) * mask, "attention_mask": mask.long(), "labels": labels}
    assert_same_gradients(*(gradients(model, model(**batch).loss) for model in pair()))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_packed_batch_with_either_kind_of_checkpointing(reentrant):
    stock, patched = (model.train() for model in pair())
    if reentrant is not None:
        patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    sequences = ids(1, sum(LENGTHS)).split(LENGTHS, 1)
    collate = transformers.DataCollatorWithFlattening()
    batch = collate([{"input_ids": x[0].tolist()} for x in sequences])
    total = sum(stock(x, labels=x).loss * (x.numel() - 1) for x in sequences)
    expected = gradients(stock, total / (sum(LENGTHS) - len(LENGTHS)))
    # Repeated calls are recorded, and then replayed.
    for _ in range(3):
        assert_same_gradients(gradients(patched, patched(**batch).loss), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing(reentrant):
    model = prefillkit.patch(build())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(gradients(with_lora(model)), gradients(with_lora(build())))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_16_bit_gradients_are_as_near_to_fp32_as_stocks(dtype, autocasts, monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (dtype,))
    models = [model if autocasts else model.to(dtype) for model in pair(initializer_range=0.05)]
    exact, errors = gradients(copy.deepcopy(models[0]).float()), []
    for model in models:
        with torch.autocast("cpu", dtype, enabled=autocasts):
            value = loss(model)
        found = gradients(model, value)
        errors.append(sum((found[name] - exact[name]).square().sum() for name in exact))
    assert errors[1] <= errors[0]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.nightly)]
)
def test_a_layer_compiles_whole_with_gradients(backend):
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden, compiled = (
        torch.randn(2, 20, 64),
        torch.compile(patched, fullgraph=True, backend=backend),
    )
    actual = gradients(patched, compiled(hidden).std())
    assert_same_gradients(actual, gradients(stock, stock(hidden).std()))


@pytest.mark.nightly
@pytest.mark.parametrize("kind", ["cache", "packed", "checkpointed"])
def test_a_model_compiles_whole_with_gradients(kind):
    model, options = prefillkit.patch(build()).train(), {}
    if kind == "packed":
        options["cu_seq_lens_q"] = torch.tensor([0, 30, 70, 140])
    elif kind == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        options["use_cache"] = False
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_gradients(*(gradients(model, loss(m, **options)) for m in (compiled, model)))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.nightly)])
def test_an_exported_program_keeps_its_gradients_or_else_the_kernels(strict, monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (torch.float32,))
    stock, patched = (nn.Sequential(model.model.layers[0].linear_attn) for model in pair())
    hidden = torch.randn(1, 20, 64)
    program = torch.export.export(patched, (hidden,), strict=strict).module()
    assert_same_gradients(*(gradients(m, m(hidden).std()) for m in (program, stock)))
    program = torch.export.export(patched.requires_grad_(False), (hidden,), strict=strict).module()
    assert kernel_calls(lambda: program(hidden)) == 2


def test_second_derivatives():
    results = []
    for model in pair():
        # torch's fused attention has none.
        model.set_attn_implementation("eager")
        slopes = torch.autograd.grad(loss(model), list(model.parameters()), create_graph=True)
        results.append(gradients(model, sum(slope.square().sum() for slope in slopes)))
    assert_same_gradients(*results)


@pytest.mark.parametrize("slow_dtypes", [(), (torch.float32,)])
@pytest.mark.parametrize("way", ["batched", "batched twice", "vmap"])
def test_a_batch_of_gradients(way, slow_dtypes, monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", slow_dtypes)
    hidden, directions = torch.randn(1, 20, 64, requires_grad=True), torch.randn(3, 1, 20, 64)

    def slopes(model):
        layer = model.model.layers[0]
        pull = partial(torch.autograd.grad, layer(hidden, None), [hidden, *layer.parameters()])
        if way == "vmap":
            return torch.vmap(pull)(directions)
        found = pull(directions, is_grads_batched=True, create_graph=way == "batched twice")
        return found if way == "batched" else torch.autograd.grad(found[0].std(), hidden)

    assert_same_gradients(*(dict(enumerate(slopes(model))) for model in pair()))


def test_torch_func_runs_the_stock_code():
    def slopes(model):
        def value(weights):
            options = {"labels": ids(1, 9), "use_cache": False}
            return torch.func.functional_call(model, weights, ids(1, 9), options).loss

        return torch.func.grad(value)(dict(model.named_parameters()))

    torch.testing.assert_close(*map(slopes, pair()), rtol=0, atol=0)


def test_the_convolutions_output_and_the_mlps_product_are_not_saved():
    layer, sizes = (
        with_lora(prefillkit.patch(build(intermediate_size=96))).model.model.layers[0],
        {},
    )

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = layer(torch.randn(1, 7, 64, requires_grad=True), None)
    counts = Counter(sizes.values())
    assert output.requires_grad
    assert counts[7 * layer.linear_attn.conv_dim] == 1 and counts[7 * 96] == 2
