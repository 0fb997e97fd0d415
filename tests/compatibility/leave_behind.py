"""Runs on the previous release, and writes what its users would have: `leave_behind.py FOLDER`.

It uses only what that release documents, so that it runs on the next one too.
"""

import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path

import torch
import transformers

import prefillkit

MODULES = ("", ".ops", ".ops.reference", ".compat", ".distributed")
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "initializer_range": 0.1,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}


def public_objects(manual):
    """What `__all__` names, what the manual names of the lazy ones, and their classes' members."""
    words = set(re.findall(r"\w+", manual))
    for suffix in MODULES:
        module = importlib.import_module(f"prefillkit{suffix}")
        lazy = {word for word in words - set(dir(module)) if hasattr(module, word)}
        for name in {*module.__all__, *lazy}:
            found = getattr(module, name)
            yield f"{module.__name__}:{name}", found
            for member in vars(found) if inspect.isclass(found) else ():
                if not member.startswith("_"):
                    yield f"{module.__name__}:{name}.{member}", getattr(found, member)


def parameters(found):
    try:
        given = inspect.signature(found).parameters.values()
    except (TypeError, ValueError):
        return None
    return [each.replace(annotation=each.empty) for each in given]


def patched_models():
    for config, dtype in (
        (transformers.Qwen3_5TextConfig(**SIZES), torch.float32),
        (transformers.Qwen3_5TextConfig(**SIZES), torch.float16),
        (transformers.Qwen3_5MoeTextConfig(**SIZES, **EXPERTS), torch.float32),
        (transformers.Qwen3NextConfig(**SIZES, **EXPERTS), torch.float32),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config).to(dtype).eval()
        prompt = torch.randint(50, (1, 20))
        yield prefillkit.patch(model), prompt, model(prompt).logits


def write_reports(folder, wheel):
    for gate, *arguments in (
        ("accuracy", "--only=quant/normal"),
        ("speed", "--only=update/27B-tp2-batch16", "--backend=cpu:portable"),
        ("regression", f"--wheel={wheel}"),
    ):
        importlib.import_module(f"ci.gates.{gate}").main(
            [*arguments, f"--report={folder / gate}.json"]
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (wheel,) = Path(prefillkit.__file__).parents[1].glob("*.whl")
    names = {name: parameters(found) for name, found in public_objects(sys.stdin.read())}
    (folder / "names.pickle").write_bytes(pickle.dumps(names))
    torch.manual_seed(0)
    with torch.no_grad():
        torch.save(list(patched_models()), folder / "models.pt")
    write_reports(folder, wheel)
