"""What the operators share. Private: nothing here is a stable interface."""

from importlib import import_module
from pathlib import Path
from types import ModuleType


def of_each_operator(pattern: str) -> list[ModuleType]:
    """Import the modules in the operators' folders whose names match."""
    paths = sorted(Path(__file__).parents[1].glob(f"*/{pattern}.py"))
    return [import_module(f"..{path.parent.name}.{path.stem}", __name__) for path in paths]
