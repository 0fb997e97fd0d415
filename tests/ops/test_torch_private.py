"""A release of torch may rename any private name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOME = ROOT / "ops/runtime/torch_private.py"
PRIVATE = r"\b(torch|forward_ad)[\w.]*\._[a-zA-Z]|\._(\w+_hooks\w*|modules|parameters|version)\b"
PROGRAM = """
import pkgutil, sys, torch._dynamo
names = [f"torch.{name}".rpartition(".")[::2] for name in sys.argv[1:]]
taken = [(home := pkgutil.resolve_name(path), n, vars(home).pop(n)) for path, n in names]
from prefillkit import ops
from prefillkit.ops.runtime.pytorch.recording import Recording
from tests.ops.inputs import outcome, update_call
for home, name, value in taken:  # torch itself would have followed the renaming.
    setattr(home, name, value)
Recording.run, call = None, update_call()
assert len({str(outcome(ops.gated_delta_rule_update, call)) for _ in range(4)}) == 1
"""


def test_one_module_holds_them_all():
    tops = ("ops", "models", "distributed", "src")
    files = (file for top in tops for file in (ROOT / top).rglob("*.py"))
    assert [file for file in files if re.search(PRIVATE, file.read_text())] == [HOME]


@pytest.mark.parametrize(
    ("names", "switch"), [(re.findall(r'_find\("(.*?)"', HOME.read_text()), "1"), ([], "0")]
)
def test_without_them_or_by_the_switch_operators_run_and_nothing_is_replayed(names, switch):
    env = os.environ | {"PREFILLKIT_REPLAY": switch}
    subprocess.run([sys.executable, "-c", PROGRAM, *names], cwd=ROOT, env=env, check=True)
