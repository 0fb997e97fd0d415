"""Running programs, and timing the stages of a release."""

import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from .logins import redacted

_CREDENTIALS = ("TWINE_", "ACTIONS_ID_TOKEN_")
_TAIL_LINES = 40


class ReleaseError(Exception):
    """The release cannot go on. The message says why, and what to do."""


@contextmanager
def stage(title: str) -> Iterator[None]:
    print(f"==== {title}", flush=True)
    start = time.monotonic()
    yield
    print(f"==== {title}: done in {time.monotonic() - start:.0f} s", flush=True)


def warn(text: str) -> None:
    if os.environ.get("GITHUB_ACTIONS") == "true":
        # It then shows on the run's own page.
        escaped = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
        print(f"::warning::{escaped}", flush=True)
    else:
        print(f"warning: {text}", flush=True)


def credentials() -> dict[str, str]:
    """What `run` keeps from a program, unless it is passed back in."""
    return {name: value for name, value in os.environ.items() if name.startswith(_CREDENTIALS)}


def run(
    *command: str | Path,
    env: Mapping[str, str | None] | None = None,
    cwd: Path | None = None,
    show: bool = False,
) -> str:
    """Run a program, and return its output unless that is shown. None in `env` unsets."""
    changed = {**os.environ, **dict.fromkeys(credentials()), **(env or {})}
    label = " ".join(Path(word).name for word in command[:3])
    try:
        done = subprocess.run(
            command,
            env={name: value for name, value in changed.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=None if show else subprocess.PIPE,
            stderr=None if show else subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise ReleaseError(f"cannot run {command[0]}: {error.strerror}") from error
    output = done.stdout or ""
    if done.returncode:
        tail = redacted(output).splitlines()[-_TAIL_LINES:]
        raise ReleaseError("\n".join([f"`{label}` exited with {done.returncode}", *tail]))
    return output
