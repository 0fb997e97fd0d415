"""`forward_branches` and `PrefixCache`, on four patched layers at Qwen3.5-0.8B's widths in bf16."""

import argparse
from itertools import count

import torch
from qwen_patch import CPU, VOCABULARY, build, prefill
from rich.console import Console
from rich.table import Table
from torch.nn.functional import cross_entropy

import prefillkit
from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import Call, time_in_turns


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", default=["branches", "training", "edit"])
    options = parser.parse_args()
    model = prefillkit.patch(build("0.8B", torch.bfloat16))
    text, branches, document = tokens(2048), tokens(8, 32), tokens(1, 16384)
    rows, store, edits = (
        torch.cat([text.expand(8, -1), branches], 1),
        prefillkit.PrefixCache(model),
        count(),
    )

    def branch_logits() -> torch.Tensor:
        return torch.stack(prefillkit.forward_branches(model, text, branches, include_last=True))

    def learn(logits: torch.Tensor) -> None:
        model.zero_grad()
        cross_entropy(logits[:, :-1].flatten(0, 1).float(), branches.flatten()).backward()  # type: ignore[no-untyped-call]

    def edit() -> None:
        # Each starts a little sooner, so that it cannot resume from where the last one did.
        edited = document.clone()
        edited[0, -295 - next(edits) :].random_(VOCABULARY)
        prefill(model, edited[:, -1:], cache=store.prefill(edited))

    cases: dict[str, dict[str, Call]] = {
        "branches": {
            "eight branches of 32 on 2,048": torch.no_grad()(branch_logits),
            "the text alone": lambda: prefill(model, text[None]),
        },
        "training": {
            "eight rows in a batch": lambda: learn(
                model(rows, logits_to_keep=33, use_cache=False).logits
            ),
            "eight branches": lambda: learn(branch_logits()),
        },
        "edit": {"a cold prefill of 16,384": lambda: prefill(model, document), "an edit": edit},
    }
    title = f"{cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("", "first", "s", "second", "s", "first / second", title=title)
    for name in options.cases:
        model.train(name == "training")
        timings = time_in_turns(cases[name], options.rounds, CPU)
        cells = (cell for each in cases[name] for cell in (each, f"{timings.median(each):.2f}"))
        table.add_row(name, *cells, f"{timings.ratio(*cases[name]):.2f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
