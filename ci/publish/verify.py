"""Installing a published release from its index, and running it."""

import time
from collections.abc import Sequence
from pathlib import Path

from ..build.wheel import Wheel
from ..gates.clean_room import clean_room
from ..steps import ReleaseError, stage
from .index import Index
from .rehearsal import install_back

#: An index behind caches lists a new file only after a while.
_WAIT_SECONDS = 600
_POLL_SECONDS = 15


def _wait_for(files: Sequence[Path], index: Index) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while missing := ", ".join(path.name for path in index.missing(files)):
        if time.monotonic() > deadline:
            raise ReleaseError(f"after {_WAIT_SECONDS} s, {index.simple_url} still lacks {missing}")
        print(f"  waiting for {missing}", flush=True)
        time.sleep(_POLL_SECONDS)


def verify(files: Sequence[Path], installed: Sequence[Wheel], index: Index) -> None:
    """The index must list `files`, and pip must bring `installed`, of which the core is first."""
    with stage(f"Install from {index.simple_url}"):
        _wait_for(files, index)
        with clean_room() as room:
            # The dependencies come from the usual index: on a test index, anyone owns their names.
            room.install(installed[0].path)
            install_back(room, index, installed)
            for wheel in installed:
                room.run("-m", "ci.gates.install", f"--wheel={wheel.path}")
