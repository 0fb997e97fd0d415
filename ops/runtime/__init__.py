"""What the operators share. Private: nothing here is a stable interface."""

from importlib import import_module
from pathlib import Path
from types import ModuleType


def of_each_operator(pattern: str) -> list[ModuleType]:
    """Import the modules in the operators' folders whose names match."""
    root = Path(__file__).parents[1]
    paths = (path.relative_to(root).with_suffix("") for path in root.glob(f"*/{pattern}.py"))
    return [import_module(f"..{'.'.join(path.parts)}", __name__) for path in sorted(paths)]
