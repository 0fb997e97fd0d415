"""The example that fine-tunes with transformers' Trainer and PEFT."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from prefillkit.ops.runtime.library.selection import load_backend
from tests.models.qwen3_5.tiny import VOCABULARY, build, ids

EXAMPLE = str(Path(__file__).parent.parent / "examples/qwen_finetune.py")


def run(*arguments):
    """The loss of each step, and how many of our kernels ran."""
    losses, before = [], load_backend("cpu").calls

    def note(self, args, state, control, logs, **_):
        losses.extend([logs["loss"]] if "loss" in logs else [])

    with (
        mock.patch.object(sys, "argv", [EXAMPLE, *map(str, arguments)]),
        mock.patch.object(transformers.PrinterCallback, "on_log", note),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
    ):
        runpy.run_path(EXAMPLE, run_name="__main__")
    return torch.tensor(losses), load_backend("cpu").calls - before


def test_the_losses_follow_stocks():
    expected, calls = run("--steps", 8, "--stock")
    assert not calls and len(expected) == 8 and expected[-1] < expected[0] - 0.5
    for flags in ([], ["--packed"]):
        losses, calls = run("--steps", 8, *flags)
        assert calls
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)


def test_a_checkpoint_learns_a_text_and_its_adapter_loads_without_prefillkit(tmp_path):
    build().save_pretrained(tmp_path)
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("w5 w6 w7\n\nw8 w9\n")
    losses, _ = run(tmp_path, "--text", text, "--steps", 2, "--output", tmp_path / "adapter")
    assert losses[1] < losses[0]
    adapted = peft.PeftModel.from_pretrained(build(), tmp_path / "adapter")
    assert not torch.equal(adapted(ids(1, 5)).logits, build()(ids(1, 5)).logits)

    text.write_text("w5\n")
    with pytest.raises(SystemExit, match="no line of two tokens"):
        run(tmp_path, "--text", text)
