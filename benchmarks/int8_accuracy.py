"""How far `prefillkit.quantize` moves a trained model's next-token distribution from fp32's.

python benchmarks/int8_accuracy.py [--model NAME_OR_FOLDER] [--text FILE] [--tokens N]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import prefillkit


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    # A model wrote the default for this benchmark, so no model has learnt it by heart.
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("prose.txt"))
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text("utf-8"), return_tensors="pt").input_ids
    if not 0 < options.tokens <= ids.shape[1]:
        parser.error(f"--tokens is {options.tokens}, and the text has {ids.shape[1]}")
    ids = ids[:, : options.tokens]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    exact = model(ids).logits[0].log_softmax(-1)
    rounded = prefillkit.quantize(model)(ids).logits[0].log_softmax(-1)

    kl = torch.nn.functional.kl_div(rounded, exact, log_target=True, reduction="batchmean")
    same = (rounded.argmax(-1) == exact.argmax(-1)).float().mean()
    print(f"{options.model}, {options.tokens} tokens: KL {kl:.4f}, same top token {same:.0%}")


if __name__ == "__main__":
    main()
