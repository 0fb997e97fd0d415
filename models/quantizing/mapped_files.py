"""transformers maps a whole checkpoint, and each page that was read counts as the process's."""

import ctypes
import os
from collections.abc import Collection
from pathlib import Path

#: Unlike MADV_DONTNEED it loses nothing, not even in a page that another model has written to.
_MADV_PAGEOUT = 21


def release_pages(files: Collection[str]) -> None:
    """A hint. Linux before 5.4 ignores it, and frees the pages only when memory runs short."""
    paths, maps = {os.path.realpath(file) for file in files}, Path("/proc/self/maps")
    for line in os.fsdecode(maps.read_bytes()).splitlines() if paths and maps.exists() else ():
        fields = line.split(maxsplit=5)
        if fields[-1] in paths:
            start, end = (int(address, 16) for address in fields[0].split("-"))
            span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)
