"""The example that fine-tunes with TRL's SFTTrainer, on ranks and in one process."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from examples.qwen_finetune import padded
from prefillkit.distributed import parallelize, prepare_trainer
from tests.distributed.serving import tokens
from tests.distributed.test_qwen3_5 import build
from tests.distributed.world import mesh

LOGGED = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "num_tokens")


@contextmanager
def launched(ranks):
    """As by torchrun. accelerate remembers what it found for the rest of a process's life."""
    from accelerate.state import AcceleratorState

    variables = {}
    if ranks > 1:
        variables = dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        variables |= {"OMP_NUM_THREADS": "1"}
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def train(ranks, *arguments):
    """What was logged at each step, and how many tokens TRL's head scored here."""
    from trl.trainer.utils import _ChunkedLogProbFunction as Head

    from examples import qwen_finetune_ranks as example

    with (
        launched(ranks),
        mock.patch.object(sys, "argv", ["example", "--steps=3", "--tokens=128", *arguments]),
        mock.patch.object(torch.accelerator, "is_available", lambda: False),
        mock.patch.object(Head, "apply", wraps=Head.apply) as head,
    ):
        history = example.train(example.parse(), ranks).state.log_history
    logs = torch.tensor([[float(step[name]) for name in LOGGED] for step in history[:-1]])
    return logs, sum(len(call.args[0]) for call in head.call_args_list)


@pytest.mark.nightly
@pytest.mark.parametrize(("ranks", "dp"), [(2, 1), (4, 2)])
def test_the_losses_follow_one_ranks(world, tmp_path, ranks, dp):
    from examples.qwen_finetune_ranks import small_task

    expected, all_tokens = train(1)
    assert expected[-1, 0] < expected[0, 0] - 0.1
    for logs, scored in world(ranks).run(train, ranks, f"--dp={dp}", f"--output={tmp_path}"):
        torch.testing.assert_close(logs, expected, rtol=1e-3, atol=0)
        assert scored <= 1.05 * all_tokens / ranks
    adapted = peft.PeftModel.from_pretrained(small_task()[0], tmp_path)
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def plain_trainer(ranks, folder):
    """Full training on padded rows, in accumulated steps, and then prediction and evaluation."""
    model, rows = build().requires_grad_(), [tokens(1, 5 + 3 * n, n)[0] for n in range(7)]
    model = parallelize(model, mesh(), train=True) if ranks > 1 else model
    examples = [{"input_ids": row.tolist()} for row in rows]
    settings = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 2)
    settings |= {"gradient_accumulation_steps": 2, "max_steps": 2, "logging_steps": 1}
    with launched(ranks):
        arguments = transformers.TrainingArguments(folder, use_cpu=True, optim="sgd", **settings)
        trainer = transformers.Trainer(model, arguments, padded, examples, examples)
        (prepare_trainer(trainer) if ranks > 1 else trainer).train()
        steps = [[step["loss"], step["grad_norm"]] for step in trainer.state.log_history[:-1]]
        logits = torch.from_numpy(trainer.predict(examples).predictions)
        return torch.tensor(steps), trainer.evaluate()["eval_loss"], logits[:, :5].logsumexp(2)


@pytest.mark.nightly
def test_transformers_own_trainer(world, tmp_path):
    expected = plain_trainer(1, tmp_path)
    for result in world(2).run(plain_trainer, 2, tmp_path):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=0)


def own_counts():
    trainer = mock.Mock(model=parallelize(build(), mesh(), train=True))
    trainer.accelerator.num_processes, trainer.args.average_tokens_across_devices = 2, False
    with pytest.raises(ValueError, match="average_tokens_across_devices is False"):
        prepare_trainer(trainer)


def test_counting_labels_on_each_rank_is_refused(world):
    world(2).run(own_counts)


def test_a_model_that_is_not_split_is_refused():
    with pytest.raises(ValueError, match=r"not been through parallelize\(..., train=True\)"):
        prepare_trainer(mock.Mock(model=build()))
