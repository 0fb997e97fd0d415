"""Fine-tune Qwen3.5 with LoRA, transformers' Trainer and the fused kernels.

pip install peft accelerate
python examples/qwen_finetune.py            # small random weights learn to count, no download
python examples/qwen_finetune.py --stock    # the same without prefillkit
python examples/qwen_finetune.py Qwen/Qwen3.5-0.8B --text notes.txt --packed --output adapter
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import prefillkit

VOCABULARY = 64


def small_model() -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        initializer_range=0.1,
    )
    return transformers.Qwen3_5ForCausalLM(config)


def counting() -> list[int]:
    first, length = random.randrange(VOCABULARY), random.randrange(20, 60)
    return [(first + n) % VOCABULARY for n in range(length)]


def padded(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(example["input_ids"]) for example in examples]
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp_min(0), "attention_mask": labels >= 0, "labels": labels}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--text", type=Path, help="with a checkpoint: one example a line, in UTF-8")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--packed", action="store_true", help="lay a batch end to end, unpadded")
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched")
    parser.add_argument("--output", type=Path, help="a folder to save the adapter in")
    options = parser.parse_args()
    if bool(options.checkpoint) != bool(options.text):
        parser.error("give a checkpoint and --text together, or neither")
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    if options.packed and options.stock:
        parser.error("--packed needs the patched model, which keeps the sequences apart")
    return options


def main() -> None:
    options = parse()
    transformers.set_seed(0)
    model: Any
    if options.checkpoint:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.checkpoint)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.checkpoint)
        lines = options.text.read_text(encoding="utf-8-sig").splitlines()
        sequences = [ids for line in lines if len(ids := tokenizer(line).input_ids) > 1]
        if not sequences:
            raise SystemExit(f"{options.text} has no line of two tokens or more")
    else:
        model, sequences = small_model(), [counting() for _ in range(128)]

    if not options.stock:
        prefillkit.patch(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    packed = transformers.DataCollatorWithFlattening()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            learning_rate=2e-4 if options.checkpoint else 1e-2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
        )
        examples: Any = [{"input_ids": ids} for ids in sequences]
        collate: Any = packed if options.packed else padded
        transformers.Trainer(model, arguments, collate, examples).train()
    if options.output:
        model.save_pretrained(options.output)


if __name__ == "__main__":
    main()
