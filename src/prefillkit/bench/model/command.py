"""The command's steps, and its table."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

from ..command import MACHINE, check_outputs, describe_machine, write_report
from .memory import within_free_memory
from .race import COMPARED_TOKENS, Result, contenders, race
from .source import Source, blaming

_FORMAT, _TOKENS = "prefillkit-model-bench", 2048
_CAPTION = (
    f"The last three columns compare the logits of up to {COMPARED_TOKENS} tokens with stock's: "
    "their relative L2 error, the KL divergence, and how often the top token is the same."
)


def _device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind not in ("cuda", "npu") or (colon and not index.isdecimal()):
        raise ValueError(f"--device is {name!r}, expected cpu, or one such as cuda, cuda:1 or npu")
    module = getattr(torch, kind, None)
    if module is None or int(index or 0) >= module.device_count():
        raise ValueError(f"torch sees no device {name}; `prefillkit doctor` says what it sees")
    # The timer waits for the current device.
    module.set_device(device := torch.device(kind, int(index or 0)))
    return device


def _lengths(source: Source, tokens: Sequence[int]) -> list[int]:
    most = getattr(source.text_config, "max_position_embeddings", None) or 0
    if 0 < most < max(tokens, default=0):
        raise ValueError(f"--tokens is {max(tokens)}, and {source.name} takes at most {most}")
    return sorted({*tokens}) or [most if 0 < most < _TOKENS else _TOKENS]


def _table(results: Sequence[Result]) -> Table:
    table = Table(
        *("tokens", "model", "ms", "tokens/s", "speed-up", "error", "KL", "same top"),
        box=None,
        caption=_CAPTION,
    )
    for column in table.columns:
        column.justify = "right"
    for r in results:
        cells = [f"{r.seconds * 1e3:,.1f}", f"{r.tokens / r.seconds:,.0f}", f"{r.speedup:.2f}x"]
        if a := r.agreement:
            cells += [f"{a.logit_error:.2%}", f"{a.kl:.2g}", f"{a.same_top_token:.0%}"]
        table.add_row(f"{r.tokens:,}", r.engine, *cells)
    return table


def bench_model(
    model: str,
    *,
    tokens: Sequence[int] = (),
    layers: int | None = None,
    dtype: str | None = None,
    device: str = "cpu",
    text: Path | None = None,
    rounds: int = 3,
    json_path: Path | None = None,
    plot_path: Path | None = None,
) -> list[Result]:
    check_outputs(json_path, plot_path)
    place, source = _device(device), Source(model, layers, dtype)
    if source.layers < source.fewest_layers:
        raise ValueError(
            f"--layers must be {source.fewest_layers} or more, to keep a full attention"
        )
    lengths = _lengths(source, tokens)
    source.require_room(place)
    ids = source.prompt(lengths[-1], text).to(place)

    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    dtype = str(source.dtype).removeprefix("torch.")
    title = f"{source.class_name}, {source.layers} of {source.all_layers} layers, {dtype}"
    where = MACHINE.format(**describe_machine())
    if place.type != "cpu":
        device = where = f"{place} ({torch.get_device_module(place).get_device_name(place)})"
    console.print(f"{model}: {title}", where, sep="\n")
    if source.why_random:
        console.print(
            f"The weights are RANDOM, because {source.why_random}. So the agreement "
            "does not tell a trained model's accuracy: random logits nearly tie, and "
            "rounding alone changes the top token."
        )
    elif not source.reads_text():
        console.print("The prompt is random tokens, because there is no tokenizer.")
    stock = source.load()
    with blaming(f"cannot move the model to {place}"):
        stock.to(place)
    models, notes = contenders(stock)
    for note in notes:
        console.print(note)

    console.print("If transformers warns that it falls back, that is about the stock model.")
    results: list[Result] = []
    try:
        for length in lengths:
            console.print(f"Timing {length:,} tokens")
            with within_free_memory(place):
                results += race(models, ids[:, :length], rounds)
    finally:
        # The shorter prompts' results outlast a longer one's failure.
        if results:
            console.print(_table(results))
        for r in (result for result in results if (result.chunk or result.tokens) < result.tokens):
            console.print(f"Stock took {r.tokens:,} tokens in chunks of {r.chunk:,}, to suit it.")
        if results and json_path:
            content: dict[str, object] = {
                "transformers": transformers.__version__,
                "model": model,
                "dtype": dtype,
            }
            content |= {"device": device, "layers": source.layers, "rounds": rounds, "notes": notes}
            content |= {"random_weights": bool(source.why_random)}
            write_report(json_path, _FORMAT, content | {"results": list(map(asdict, results))})
    if plot_path:
        from ..plot import plot_bars

        names = [f"{r.engine}/{r.tokens:,} tokens" for r in results]
        panel = {"speed-up over stock": ([r.speedup for r in results], "{:.2f}x")}
        plot_bars(plot_path, f"{title}\n{where}", names, panel)
    return results
