"""Answer several questions on one long file, which a `PrefixCache` lets the model read only once.

python examples/questions_on_a_file.py README.md    # small random weights, no download
python examples/questions_on_a_file.py README.md --checkpoint Qwen/Qwen3.5-0.8B --ask "Why?" "How?"
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

import prefillkit

QUESTIONS = ("What is this about?", "Who is it for?", "What are its limits?")


def load(checkpoint: str | None) -> tuple[Any, Callable[[str], Any], Callable[[Any], Any]]:
    """The model, and functions from text to tokens and back. Random weights read bytes."""
    if checkpoint:
        tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint)
        return AutoModelForCausalLM.from_pretrained(checkpoint), tokenizer.encode, tokenizer.decode
    config = Qwen3_5TextConfig(
        vocab_size=256, hidden_size=256, intermediate_size=512, num_hidden_layers=4
    )
    model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model.eval(), lambda text: list(text.encode()), bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--checkpoint")
    parser.add_argument("--ask", nargs="+", default=QUESTIONS)
    parser.add_argument("--new-tokens", type=int, default=16)
    options = parser.parse_args()
    model, encode, decode = load(options.checkpoint)
    store, text = prefillkit.PrefixCache(prefillkit.patch(model)), options.file.read_text()

    seconds = []
    for question in options.ask:
        prompt = torch.tensor([encode(f"{text}\n\nQuestion: {question}\nAnswer:")])
        start = time.perf_counter()
        cache = store.prefill(prompt)
        seconds.append(time.perf_counter() - start)
        tokens = model.generate(prompt, cache=cache, max_new_tokens=options.new_tokens)
        answer = decode(tokens[0, prompt.shape[1] :].tolist())
        print(f"{prompt.shape[1]} tokens in {seconds[-1]:.2f} s  {question} {answer!r}")
    saved = len(seconds) * seconds[0] - sum(seconds)
    print(f"saved about {saved:.2f} s, with {store.nbytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
