"""The example that fine-tunes with TRL's SFTTrainer, on ranks and in one process."""

import os
import sys
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

from prefillkit.distributed import prepare_trainer
from tests.distributed.cases import nightly
from tests.distributed.test_qwen3_5 import build

LOGGED = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "num_tokens")


def train(ranks, *arguments):
    """What was logged at each step, and how many tokens TRL's head scored here."""
    from accelerate.state import AcceleratorState
    from trl.trainer.utils import _ChunkedLogProbFunction as Head

    from examples import qwen_finetune_ranks as example

    launch = {}
    if ranks > 1:
        launch = dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
        launch |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        launch |= {"OMP_NUM_THREADS": "1"}
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with (
            mock.patch.object(sys, "argv", ["example", "--steps=3", "--tokens=128", *arguments]),
            mock.patch.dict(os.environ, launch),
            mock.patch.object(torch.accelerator, "is_available", lambda: False),
            mock.patch.object(Head, "apply", wraps=Head.apply) as head,
        ):
            history = example.train(example.parse(), ranks).state.log_history
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    logs = torch.tensor([[float(step[name]) for name in LOGGED] for step in history[:-1]])
    return logs, sum(len(call.args[0]) for call in head.call_args_list)


@pytest.mark.parametrize(("ranks", "dp"), [(2, 1), nightly(4, 2)])
def test_the_losses_follow_one_ranks(world, tmp_path, ranks, dp):
    from examples.qwen_finetune_ranks import small_task

    expected, all_tokens = train(1)
    assert expected[-1, 0] < expected[0, 0] - 0.1
    for logs, scored in world(ranks).run(train, ranks, f"--dp={dp}", f"--output={tmp_path}"):
        torch.testing.assert_close(logs, expected, rtol=1e-3, atol=0)
        assert scored <= 1.05 * all_tokens / ranks
    adapted = peft.PeftModel.from_pretrained(small_task()[0], tmp_path)
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_a_model_that_is_not_split_is_refused():
    with pytest.raises(ValueError, match=r"not been through parallelize\(..., train=True\)"):
        prepare_trainer(mock.Mock(model=build()))
