# /// script
# dependencies = ["nox>=2025.5.1", "py-rattler", "tomli; python_version < '3.11'", "uv"]
# ///
"""Every task of the project. `ci/nox --list` describes them; ci/sessions/ defines them."""

import importlib
import pkgutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent

nox.needs_version = ">=2025.5.1"
# uv links torch into each environment from one download.
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

sys.path.insert(0, str(ROOT))
if fault := importlib.import_module("ci.logins").exposed_mirror():
    sys.exit(fault)
for area in pkgutil.iter_modules([str(ROOT / "ci" / "sessions")]):
    importlib.import_module(f"ci.sessions.{area.name}")
