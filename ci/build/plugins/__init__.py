"""Plugin wheels. Each is built from a small source tree, staged from the project's own."""

import json
import shutil
from pathlib import Path
from string import Template

from ...toml import read_toml
from ...variants import Variant

_TEMPLATES = Path(__file__).parent / "template"
_TOOLKIT_NAMES = {"cuda": "CUDA", "ascend": "CANN"}
_MARKER = ".prefillkit-plugin"


def stage(variant: Variant, source: Path, destination: Path) -> Path:
    """Make `destination` a project that builds the variant's wheel with any PEP 517 front end.

    `source` is a checkout or an unpacked sdist. Files keep their times, so a build tree that is
    kept elsewhere recompiles only what changed.
    """
    if not variant.is_plugin:
        raise ValueError(f"{variant.name} is the core wheel, expected a plugin variant")
    project = read_toml(source / "pyproject.toml")["project"]
    facts = {
        "variant": variant.name,
        "backend": variant.backend,
        "toolkit": variant.toolkit,
        "toolkit_name": _TOOLKIT_NAMES[variant.backend],
        "license": variant.license,
        "version": project["version"],
        "requires_python": project["requires-python"],
        "urls": "".join(
            f"{json.dumps(name)} = {json.dumps(url)}\n"
            for name, url in project.get("urls", {}).items()
        ),
    }
    if (destination / _MARKER).exists():
        shutil.rmtree(destination)
    elif destination.exists() and any(destination.iterdir()):
        raise ValueError(f"{destination} holds other files, expected a new or a staged folder")
    package = destination / f"prefillkit_{variant.name}"
    package.mkdir(parents=True)
    (destination / _MARKER).touch()

    not_native = shutil.ignore_patterns("*.py", "__pycache__")
    shutil.copytree(source / "ops", destination / "ops", ignore=not_native)
    for name in ("CMakeLists.txt", "LICENSE"):
        shutil.copy2(source / name, destination)
    for template in _TEMPLATES.glob("*.in"):
        folder = package if template.stem == "__init__.py" else destination
        (folder / template.stem).write_text(Template(template.read_text()).substitute(facts))
    return destination
