"""How far `prefillkit.quantize` moves a trained model's next-token distribution from fp32's.

python benchmarks/int8_accuracy.py [--model NAME_OR_FOLDER] [--text FILE] [--tokens N]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import prefillkit


def int8_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What a patched model runs, here for models that `patch` does not take. It has no window."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return prefillkit.ops.causal_attention(q, k, v, scale=scaling, int8=True), None


def report(what: str, logits: Tensor, exact: Tensor) -> None:
    pair = logits.log_softmax(-1), exact.log_softmax(-1)
    kl = torch.nn.functional.kl_div(*pair, log_target=True, reduction="batchmean")
    same = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
    print(f"{what}: KL from fp32 {kl:.4f}, same top token {same:.0%}")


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
    exact = model(ids).logits[0]
    report("int8 Linears", prefillkit.quantize(model)(ids).logits[0], exact)
    AttentionInterface.register("int8", int8_attention)
    model.set_attn_implementation("int8")
    report("int8 Linears and attention", model(ids).logits[0], exact)


if __name__ == "__main__":
    main()
