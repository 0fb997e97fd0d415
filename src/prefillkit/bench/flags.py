"""Command-line flags that are refused in one line, with status 2, before anything is measured."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LONGEST_MESSAGE = 300


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        line = " ".join(message.split())
        if len(line) > _LONGEST_MESSAGE:
            line = f"{line[: _LONGEST_MESSAGE // 2]} ... {line[-_LONGEST_MESSAGE // 2 :]}"
        self.exit(2, f"{self.prog}: error: {line}\n")


def count_up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        digits = text.lstrip("0")
        # The length comes first, because int() refuses thousands of digits.
        if not digits.isdecimal() or len(digits) > len(str(most)) or not 1 <= int(digits) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(digits)

    return count


def check_output(path: Path, suffixes: tuple[str, ...] = ()) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
    if suffixes and path.suffix not in suffixes:
        raise ValueError(f"cannot write {path}: expected one of {', '.join(suffixes)}")
