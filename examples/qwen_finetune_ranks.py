"""Fine-tune Qwen3.5 with TRL's SFTTrainer, with each packed batch split over the ranks.

pip install trl peft
torchrun --nproc-per-node 2 examples/qwen_finetune_ranks.py    # random weights, no download
python examples/qwen_finetune_ranks.py                         # the same losses in one process
torchrun --nproc-per-node 2 examples/qwen_finetune_ranks.py Qwen/Qwen3.5-0.8B --text notes.txt
"""

import argparse
import os
import string
import tempfile
from pathlib import Path
from typing import Any

import datasets  # type: ignore[import-untyped]
import peft
import tokenizers
import torch
import transformers
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

import prefillkit
from prefillkit.distributed import init_mesh, parallelize, prepare_trainer


def small_task() -> tuple[Any, Any, list[str]]:
    """A model that has yet to learn the alphabet, its tokenizer and its texts."""
    letters = string.ascii_lowercase
    vocabulary = {symbol: number for number, symbol in enumerate(["<end>", *letters])}
    tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])),
        eos_token="<end>",
    )
    sizes: dict[str, Any] = {
        **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    }
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(vocabulary), initializer_range=0.1, **sizes
    )
    texts = [(letters * 9)[n % 26 :][: 10 + n * 37 % 190] for n in range(64)]
    return transformers.Qwen3_5ForCausalLM(config), tokenizer, texts


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--text", type=Path, help="with a checkpoint: one example a line, in UTF-8")
    parser.add_argument("--tokens", type=int, default=256, help="in a packed row")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dp", type=int, default=1, help="how many replicas the ranks form")
    parser.add_argument("--output", type=Path, help="a folder to save the adapter in")
    options = parser.parse_args()
    if bool(options.checkpoint) != bool(options.text):
        parser.error("give a checkpoint and --text together, or neither")
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def train(options: argparse.Namespace, ranks: int) -> Any:
    transformers.set_seed(0)  # The ranks must draw the same adapter.
    if options.checkpoint:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.checkpoint)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.checkpoint)
        texts = list(filter(None, options.text.read_text(encoding="utf-8-sig").splitlines()))
    else:
        model, tokenizer, texts = small_task()
    if ranks > 1:
        parallelize(model, init_mesh(options.dp, ranks // options.dp), train=True)
    else:
        prefillkit.patch(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))

    with tempfile.TemporaryDirectory() as scratch:
        arguments = SFTConfig(
            scratch,
            max_steps=options.steps,
            packing=True,
            max_length=options.tokens,
            per_device_train_batch_size=2 // min(options.dp, 2),
            learning_rate=2e-4 if options.checkpoint else 1e-2,
            use_cpu=not torch.accelerator.is_available(),
            bf16=bool(options.checkpoint),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = datasets.Dataset.from_dict({"text": texts})
        trainer = SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        if ranks > 1:
            prepare_trainer(trainer)
        trainer.train()
        if options.output:
            trainer.save_model(options.output)
    return trainer


if __name__ == "__main__":
    train(parse(), int(os.environ.get("WORLD_SIZE", 1)))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
