"""`parallelize(model, mesh, train=True)` against one process."""

import copy
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.neftune import activate_neftune

from prefillkit import patch
from prefillkit.distributed import RankMismatchError, parallelize
from prefillkit.distributed.splitting.training import loss as loss_module
from tests.distributed.cases import nightly
from tests.distributed.families import family, needs_deepseek
from tests.distributed.serving import assert_same, only_split, tokens
from tests.distributed.test_packed import positions_of
from tests.distributed.test_qwen3_5 import IMAGE_TOKEN, build
from tests.distributed.world import mesh
from tests.models.accelerator import GPU, installed_libraries, on
from tests.models.qwen3_5.tiny import assert_same_gradients

DENSE, MOE = "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"


def trainable(kind=DENSE, lora=False, checkpoints=None, **overrides):
    model = build(kind, **overrides).train().requires_grad_()
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config) if lora else model


def packed(*lengths, seed=0):
    ids, positions = tokens(1, sum(lengths), seed), positions_of(lengths)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def padded():
    """The last column of left padding predicts a label."""
    ids, mask = tokens(3, 29), torch.ones(3, 29, dtype=torch.long)
    mask[0, :11], mask[1, 5:] = 0, 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gradients_of(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in found.items()}


def assert_same_steps(model, one, batches):
    """Gradients add up over the batches."""
    for batch in batches:
        with only_split():
            outputs, expected = model(**batch), one(**batch).loss
            assert outputs.logits is None
            assert_same(outputs.loss, expected)
            outputs.loss.backward()
        expected.backward()
        assert_same_gradients(gradients_of(model), gradients_of(one))


def steps(split, options):
    model = parallelize(trainable(**options), mesh(), split=split, train=True)
    batches = [packed(150, 3, 141) | {"num_items_in_batch": 500}, padded(), packed(2)]
    if options.get("kind") == MOE:
        batches = [batch | {"output_router_logits": True} for batch in batches]
    assert_same_steps(model, patch(trainable(**options)), batches)


@pytest.mark.parametrize(
    ("cp", "split", "options"),
    [
        (2, "auto", {"kind": MOE, "tie_word_embeddings": True}),
        (2, "zigzag", {"lora": True, "checkpoints": "reentrant"}),
        nightly(4, "contiguous", {"kind": MOE, "checkpoints": "plain"}),
        nightly(3, "auto", {"kind": MOE, "lora": True}),
        nightly(4, "zigzag", {"checkpoints": "reentrant", "head_dim": 24}),
        nightly(1, "auto", {}),
    ],
)
def test_each_rank_has_one_processs_loss_and_gradients(world, cp, split, options):
    world(cp).run(steps, split, options)


def steps_as_on_an_accelerator():
    model = parallelize(trainable(), mesh(), split="zigzag", train=True)
    with on(GPU), installed_libraries() as calls:
        assert_same_steps(model, patch(trainable()), [packed(150, 3, 141), padded()])
        calls.clear()
        model(**packed(150, 141)).loss.backward()
    assert set(calls) == {"fla", "causal-conv1d"}


def test_an_accelerator_trains_on_the_libraries(world):
    world(2).run(steps_as_on_an_accelerator)


def own_loss():
    model, one = parallelize(trainable(), mesh(), train=True), trainable()
    inputs = [torch.randn(2, 21, 48, generator=torch.manual_seed(0)).requires_grad_() for _ in "ab"]
    for each, embeddings in zip((model, one), inputs, strict=True):
        penalty = each.model.norm.weight.square().sum()
        (each(inputs_embeds=embeddings).logits.square().mean() + penalty).backward()
    actual, expected = ({**gradients_of(m), "": x.grad} for m, x in zip((model, one), inputs))  # noqa: B905
    assert_same_gradients(actual, expected)


def test_a_loss_of_your_own_and_the_inputs_gradient(world):
    world(2).run(own_loss)


def with_images():
    kind, batch = "Qwen3_5ForConditionalGeneration", packed(8, 13)
    batch["input_ids"] = batch["input_ids"] % 90
    batch["input_ids"][0, 11:15] = IMAGE_TOKEN
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).long()
    batch["pixel_values"] = torch.arange(16 * 24.0).view(16, 24).sin()
    batch["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    model = parallelize(trainable(kind), mesh(), train=True)
    assert_same_steps(model, patch(trainable(kind)), [batch])


@pytest.mark.nightly
def test_the_vision_tower_trains_too(world):
    world(2).run(with_images)


def head_calls():
    model, rows = parallelize(trainable(), mesh(), train=True), []
    batch, entropy = packed(61), torch.nn.functional.cross_entropy
    batch["labels"][0, :21] = -100

    def counting(logits, *args, **kwargs):
        rows.append(len(logits))
        return entropy(logits, *args, **kwargs)

    with (
        mock.patch.object(loss_module, "_TILE_TOKENS", 8),
        mock.patch.object(loss_module.F, "cross_entropy", counting),
        torch.autograd.graph.saved_tensors_hooks(no_logits, lambda saved: saved),
    ):
        model(**batch)
    return rows


def no_logits(saved):
    assert saved.shape[-1:] != (96,) or not saved.is_floating_point() or saved.is_leaf
    return saved


def test_a_rank_scores_its_share_of_the_labels_in_tiles(world):
    assert world(2).run(head_calls) == [[7, 7, 6]] * 2


def under_autocast():
    def error(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        found = gradients_of(model)
        return sum((found[name] - exact[name]).square().sum() for name in exact).sqrt()

    batch, one = packed(150, 3, 141), patch(trainable())
    one(**batch).loss.backward()
    exact, model = gradients_of(one), trainable(checkpoints="plain")
    assert error(parallelize(model, mesh(), train=True)) <= 1.25 * error(patch(trainable()))


@pytest.mark.nightly
def test_autocast_is_as_near_to_fp32_as_in_one_process(world):
    world(2).run(under_autocast)


def ddp(model, dp):
    return DistributedDataParallel(model, process_group=dp.get_group())


def sharded(model, dp):
    layers = model.model.layers
    for module in (layers[0].linear_attn, layers[1].mlp, *layers, model.lm_head, model):
        fully_shard(module, mesh=dp)
    return model


def data_parallel(wrap, wraps_first):
    ranks, model, one = mesh(dp=2), trainable(checkpoints="plain"), patch(trainable())
    wrapped = wrap(model, ranks["dp"]) if wraps_first else None
    parallelize(model, ranks, train=True)
    wrapped = wrapped or wrap(model, ranks["dp"])
    batches = [packed(30, 7), packed(2, 3, 9, seed=1)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, one)]
    for _ in range(2):
        with only_split():
            wrapped(**batches[ranks["dp"].get_local_rank()]).loss.backward()
        (sum(one(**batch).loss for batch in batches) / 2).backward()
        assert_same_gradients(gradients_of(model), gradients_of(one))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("wrap", "wraps_first"), [nightly(ddp, False), (sharded, False), nightly(sharded, True)]
)
def test_over_dp(world, wrap, wraps_first):
    world(4).run(data_parallel, wrap, wraps_first)


def saved(folder):
    model = parallelize(trainable(), mesh(), train=True)
    model(**packed(9, 20)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(folder)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    dist.barrier()
    loaded = type(model).from_pretrained(folder).train()
    assert_same_steps(twin, loaded, [padded()])
    prompt, options = tokens(1, 12), {"max_new_tokens": 3}
    assert model.eval().generate(prompt, **options).equal(loaded.eval().generate(prompt, **options))


@pytest.mark.nightly
def test_a_trained_model_saves_copies_and_generates(world, tmp_path):
    world(2).run(saved, tmp_path)


def not_split():
    model, one, batch = parallelize(trainable(), mesh(), train=True), patch(trainable()), padded()
    with_gap = batch | {
        "attention_mask": batch["attention_mask"].index_fill(1, torch.tensor(20), 0)
    }
    for each in (model, one):
        each.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    cases = {"a hook on the output head": batch, "a cache": batch | {"use_cache": True}}
    for cause, inputs in cases.items():
        with pytest.warns(UserWarning, match=f"{cause} is not split"):
            model(**inputs).loss.backward()
        one(**inputs).loss.backward()
        assert_same_gradients(gradients_of(model), gradients_of(one))
    with pytest.warns(UserWarning, match="between two tokens predicts is not split"):
        loss = parallelize(trainable(), mesh(), train=True)(**with_gap).loss
    assert_same(loss, patch(trainable())(**with_gap).loss)


@pytest.mark.nightly
def test_what_is_not_split_has_the_same_gradients(world):
    world(2).run(not_split)


def with_prompt(model):
    torch.manual_seed(1)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(model, config)


def only_the_loss_is_split():
    for wrap, batch in (
        (with_prompt, padded()),
        (lambda model: sharded(model, mesh()["dp"]), packed(30) | {"use_cache": True}),
    ):
        model, one = wrap(parallelize(trainable(), mesh(), train=True)), wrap(patch(trainable()))
        with pytest.warns(UserWarning, match="a prefill with .* is not split"):
            model(**batch).loss.backward()
        one(**batch).loss.backward()
        assert_same_gradients(gradients_of(model), gradients_of(one))


def test_a_whole_prefill_under_a_split_loss(world):
    world(2).run(only_the_loss_is_split)


def with_noise():
    model, one = parallelize(trainable(), mesh(), train=True), patch(trainable())
    for each in (model, one):
        activate_neftune(each, 5.0)
        torch.manual_seed(0)
        each(**padded()).loss.backward()
    assert_same_gradients(gradients_of(model), gradients_of(one))


def test_neftune_adds_one_processs_noise(world):
    world(2).run(with_noise)


def refusals():
    frozen, batch = parallelize(build(), mesh()), packed(9)
    with pytest.raises(RuntimeError, match=r"call parallelize\(model, mesh, train=True\)"):
        (frozen(**batch).loss / 2).backward()
    with pytest.raises(RuntimeError, match="train=True"):
        frozen.train()(batch["input_ids"]).logits.sum().backward()
    with pytest.raises(RuntimeError, match="train=True"):
        parallelize(build().model, mesh()).train()(batch["input_ids"])[0].sum().backward()
    with pytest.raises(RuntimeError, match="train=True"):
        frozen.requires_grad_()(**batch)
    with pytest.raises(ValueError, match="the mesh has TP 2"):
        parallelize(build(), mesh(cp=1), train=True)

    model = parallelize(trainable(), mesh(), train=True)
    with (
        torch.set_grad_enabled(dist.get_rank() == 0),
        pytest.raises(RankMismatchError, match="grad mode"),
    ):
        model(**batch)
    with pytest.raises(ValueError, match=r"labels has shape \[1, 8\]"):
        model(batch["input_ids"], labels=batch["labels"][:, 1:])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(**batch).loss, model.model.norm.weight, create_graph=True)
    with pytest.raises(ValueError, match="use fully_shard"):
        FullyShardedDataParallel(model, device_id=torch.device("cpu"))(**batch)


def test_refusals(world):
    world(2).run(refusals)


def deepseek_trains():
    with pytest.raises(ValueError, match=r"train is True, but .* DeepSeek-V4"):
        parallelize(family("deepseek").build(), mesh(), train=True)


@needs_deepseek
def test_deepseek_is_refused(world):
    world(2).run(deepseek_trains)
