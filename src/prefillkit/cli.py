"""The `prefillkit` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import prefillkit

from ._run import run
from .bench.command import bench
from .bench.flags import Parser, count_up_to
from .doctor import doctor
from .models.versions import check_transformers_version

#: Far more threads than cores can exhaust the process's limits, and OpenMP then aborts.
_MOST_THREADS = max(256, os.cpu_count() or 0)
_MOST_RANKS, _MOST_TOKENS, _MOST_LAYERS, _MOST_ROUNDS = 65536, 2**24, 512, 1000
_MODEL_OPTIONS = ("model", "tokens", "layers", "dtype", "device", "text", "rounds")


def _add_model_options(timing: Parser) -> None:
    group = timing.add_argument_group("your own model", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="time its prefill: stock, patched and in int8. A config alone gets random weights",
    )
    add(
        "--tokens",
        nargs="+",
        type=count_up_to(_MOST_TOKENS),
        metavar="N",
        help="the prompts' lengths; 2048 by default",
    )
    add(
        "--layers",
        type=count_up_to(_MOST_LAYERS),
        metavar="N",
        help="keep only the first N, on random weights, so that no weight is downloaded",
    )
    add("--dtype", choices=("bfloat16", "float16", "float32"), help="the config's by default")
    add("--device", help="cpu by default, or one such as cuda:0 or npu")
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="the prompt, in UTF-8; some English prose by default",
    )
    add("--rounds", type=count_up_to(_MOST_ROUNDS), metavar="N", help="3 by default")


def _bench(options: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(options).items() if name in _MODEL_OPTIONS}
    if "model" not in given:
        if given:
            raise ValueError(f"--{next(iter(given))} needs --model")
        bench(every_shape=options.all, json_path=options.json, plot_path=options.plot)
        return
    if options.all:
        raise ValueError("--all is for the operators, and cannot go with --model")
    try:
        check_transformers_version()
    except (ImportError, RuntimeError) as error:
        raise ValueError(f"--model needs transformers. {error}") from error
    from .bench.model.command import bench_model

    bench_model(**given, json_path=options.json, plot_path=options.plot)


def _parser() -> Parser:
    parser = Parser(prog="prefillkit", description=prefillkit.__doc__)
    parser.add_argument("--version", action="version", version=prefillkit.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("doctor", help="say which backends are in use, and what is missing")
    check.add_argument(
        "--model", metavar="NAME_OR_FOLDER", help="also say what a rank needs to load this"
    )
    check.add_argument(
        "--ranks",
        type=count_up_to(_MOST_RANKS),
        metavar="N",
        help="the CP x TP ranks that will serve --model; 1 by default",
    )
    timing = commands.add_parser("bench", help="time the CPU operators, or your own model")
    timing.add_argument(
        "--all", action="store_true", help="time every shape, not just one for each operator"
    )
    timing.add_argument(
        "--threads",
        type=count_up_to(_MOST_THREADS),
        help=f"at most {_MOST_THREADS}; torch's own count by default",
    )
    timing.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    timing.add_argument("--plot", type=Path, metavar="FILE", help="draw them to a PNG, SVG or PDF")
    _add_model_options(timing)
    commands.add_parser(
        "run",
        help="run a program, and patch each model that it loads",
        usage="%(prog)s (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]",
        description="Run a program, and patch each model that it loads with from_pretrained.",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    # The program's arguments must not reach argparse, which would take some for its own.
    if argv[:1] == ["run"] and argv[1:2] not in (["-h"], ["--help"]):
        try:
            run(argv[1:])
        except (ValueError, OSError) as error:
            parser.error(str(error))
    options = parser.parse_args(argv)
    if options.command == "doctor":
        if options.ranks and options.model is None:
            parser.error("--ranks needs --model")
        return 0 if doctor(options.model, options.ranks or 1) else 1
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        _bench(options)
    except (ValueError, OSError) as error:
        print(f"prefillkit: error: {error}", file=sys.stderr)
        return 2
    return 0
