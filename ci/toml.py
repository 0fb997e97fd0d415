"""Reading TOML on every supported Python."""

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_CHARACTERS = 1 << 24


def read_toml(path: Path) -> dict[str, Any]:
    """Raises ValueError, naming the file, if it cannot be read."""
    try:
        # Editors on Windows may put a byte order mark first.
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"it has more than {_MOST_CHARACTERS} characters")
        return tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
