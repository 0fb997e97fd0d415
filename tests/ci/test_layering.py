"""The checks of `lint` fail on an import or an include that points the wrong way."""

import re
import subprocess
import sys

import pytest

from ci.environments import ROOT
from ci.toml import read_toml

CONTRACTS = read_toml(ROOT / "pyproject.toml")["tool"]["importlinter"]["contracts"]
(CI_LAYERS,) = (each["layers"] for each in CONTRACTS if each.get("containers") == ["ci"])
#: A project in little, with an operator that no list names.
RIGHT = {
    "ci/__init__.py": "import prefillkit.cli",
    **{f"ci/{name}.py": "" for name in re.findall(r"\w+", " ".join(CI_LAYERS))},
    "prefillkit/__init__.py": "from . import ops, door",
    "prefillkit/cli.py": "from . import distributed, door",
    "prefillkit/door.py": "from .models import family",
    "prefillkit/distributed/__init__.py": "from ..models import family\nfrom .. import ops",
    "prefillkit/models/__init__.py": "",
    "prefillkit/models/family.py": "from .. import ops\nfrom ..ops.runtime import checks",
    "prefillkit/ops/__init__.py": "from . import reference, toy, other",
    "prefillkit/ops/reference.py": "from .toy import native\nfrom . import other",
    "prefillkit/ops/runtime/__init__.py": "",
    "prefillkit/ops/runtime/checks.py": "import torch",
    "prefillkit/ops/toy/__init__.py": "from . import native\nfrom .. import runtime",
    "prefillkit/ops/toy/native.py": "from ..runtime import checks",
    "prefillkit/ops/other/__init__.py": "",
    "prefillkit/ops/composite/__init__.py": "from .. import other, toy",
    "ops/runtime/abi.h": "#include <stdint.h>",
    "ops/runtime/cuda/launch.cuh": '#include "../abi.h"',
    "ops/toy/abi.h": '#include "../runtime/abi.h"',
    "ops/toy/cpu/toy.cpp": '#include "../abi.h"\n#include "runtime/abi.h"',
    "ops/other/abi.h": "",
    "ops/other/validate.h": "",
    "ops/composite/abi.h": '#include "../toy/abi.h"\n#include "../other/abi.h"',
    "ci/model.h": "",
}
#: An editable install's hook would find the real package first.
LINT_IMPORTS = """
import sys
from importlib.machinery import PathFinder
from importlinter.cli import lint_imports
sys.meta_path.insert(0, PathFinder)
sys.exit(lint_imports(sys.argv[1], no_cache=True))
"""


def check(folder, planted, *arguments):
    for name, text in RIGHT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n{planted.get(name, '')}\n")
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def check_imports(folder, planted):
    pytest.importorskip("importlinter", reason="import-linter needs Python 3.11")
    return check(folder, planted, "-c", LINT_IMPORTS, ROOT / "pyproject.toml")


def check_includes(folder, planted):
    return check(folder, planted, "-I", ROOT / "ci/includes.py")


def test_the_right_way_passes(tmp_path):
    status, printed = check_imports(tmp_path, {})
    assert status == 0 and f"{len(CONTRACTS)} kept, 0 broken" in printed, printed
    assert check_includes(tmp_path, {}) == (0, "")


@pytest.mark.parametrize(
    ("file", "imported"),
    [
        ("prefillkit/ops/runtime/checks.py", "prefillkit.ops.other"),
        ("prefillkit/ops/toy/native.py", "prefillkit.ops.other"),
        ("prefillkit/ops/toy/native.py", "prefillkit.ops.reference"),
        ("prefillkit/ops/toy/native.py", "prefillkit.ops.composite"),
        ("prefillkit/ops/toy/native.py", "prefillkit.ops"),
        ("prefillkit/ops/toy/native.py", "prefillkit.models"),
        ("prefillkit/models/family.py", "prefillkit.distributed"),
        ("prefillkit/models/family.py", "prefillkit.door"),
        ("prefillkit/distributed/__init__.py", "prefillkit"),
        ("prefillkit/cli.py", "ci"),
        ("prefillkit/cli.py", "tests"),
        ("ci/__init__.py", "tests"),
        ("ci/emulators.py", "ci.gates"),
        ("ci/build.py", "ci.publish"),
    ],
)
def test_a_wrong_import_fails(tmp_path, file, imported):
    status, printed = check_imports(tmp_path, {file: f"def late():\n    import {imported}"})
    assert status == 1 and f"-> {imported} (l." in printed, printed


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("ops/runtime/cuda/launch.cuh", '#include "../../toy/abi.h"'),
        ("ops/runtime/abi.h", "#  include <toy/abi.h>"),
        ("ops/toy/cpu/toy.cpp", '#include "../../other/abi.h"'),
        ("ops/toy/abi.h", '#include "../runtime/../other/abi.h"'),
        ("ops/toy/abi.h", '#include "../../ci/model.h"'),
        ("ops/toy/abi.h", '#include "../composite/abi.h"'),
        ("ops/composite/abi.h", '#include "../other/validate.h"'),
    ],
)
def test_a_wrong_include_fails(tmp_path, file, include):
    status, printed = check_includes(tmp_path, {file: include})
    assert status == 1 and printed.startswith(f"{file}:"), printed
