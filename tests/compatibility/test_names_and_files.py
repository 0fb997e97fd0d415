"""The previous release's names and signatures still hold, and its files still open."""

import inspect
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prefillkit
from ci.environments import ROOT
from ci.gates.floors import FloorsFile
from ci.gates.report import read_report
from ci.publish import page
from ci.toml import read_toml
from prefillkit.bench.shapes import Use, names_for


@pytest.fixture(scope="module")
def left(previous, manual, tmp_path_factory):
    folder = tmp_path_factory.mktemp("left")
    env = os.environ | {"PYTHONPATH": f"{previous.site}{os.pathsep}{previous.source}"}
    command = [sys.executable, Path(__file__).with_name("leave_behind.py"), folder]
    subprocess.run(command, input=manual, text=True, env=env, cwd=folder, check=True)
    return folder


def breaks(before, function):
    """How a call that fitted the parameters `before` could fail now, or mean something else."""
    now = inspect.signature(function).parameters
    for position, old in enumerate(before):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            if all(new.kind != old.kind for new in now.values()):
                yield f"{old} is gone"
        elif (new := now.get(old.name)) is None:
            yield f"{old.name} is gone"
        elif new.kind not in (old.kind, new.POSITIONAL_OR_KEYWORD):
            yield f"{old.name} is now {new.kind.description}"
        elif old.kind != old.KEYWORD_ONLY and list(now).index(old.name) != position:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and new.default != old.default:
            yield f"{old.name} has another default"
    for new in now.values():
        required = new.default is new.empty and new.kind not in (
            new.VAR_POSITIONAL,
            new.VAR_KEYWORD,
        )
        if required and all(old.name != new.name for old in before):
            yield f"{new.name} is new and required"


def test_every_public_name_takes_the_calls_that_it_did(left):
    names = pickle.loads((left / "names.pickle").read_bytes())
    assert names["prefillkit.ops:causal_conv1d_qkv"] and names["prefillkit.distributed:MtpDraft"]
    found = {name: pkgutil.resolve_name(name) for name in names}
    changes = {n: list(breaks(names[n], found[n])) for n in names if names[n] is not None}
    assert not {name: change for name, change in changes.items() if change}


@pytest.mark.parametrize(
    ("now", "change"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, []),
        (lambda a, b=1: 0, ["c is gone"]),
        (lambda a, *, b=1, c=2: 0, ["b is now keyword-only"]),
        (lambda a, c=2, b=1: 0, ["b has moved"]),
        (lambda a, b=1, *, c=3: 0, ["c has another default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_a_changed_signature_is_caught(now, change):
    before = list(inspect.signature(lambda a, b=1, *, c=2: 0).parameters.values())
    assert list(breaks(before, now)) == change


@torch.no_grad()
def run(model, prompt):
    with torch.profiler.profile() as profile:
        logits = model(prompt).logits
    return logits, " ".join(e.name for e in profile.events() if e.name.startswith("prefillkit::"))


def test_a_pickled_patched_model_runs_fused_and_unpatches(left):
    stored = torch.load(left / "models.pt", weights_only=False)
    assert stored
    for model, prompt, expected in stored:
        close = dict.fromkeys(("rtol", "atol"), 1e-4 if model.dtype == torch.float32 else 1e-2)
        logits, kernels = run(model, prompt)
        torch.testing.assert_close(logits, expected, **close)
        assert all(name in kernels for name in ("conv1d", "gated_delta", "gated_norm"))
        logits, kernels = run(prefillkit.unpatch(model), prompt)
        torch.testing.assert_close(logits, expected, **close)
        assert not kernels and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("gate", ["accuracy", "speed", "regression"])
def test_a_report_opens_and_is_drawn(left, gate):
    report = read_report(left / f"{gate}.json")
    drawn = "".join(page._SECTIONS[report["gate"]](report))
    assert ("<img" if report["results"] else "not applicable") in drawn


def test_floors_gate_as_they_did(previous, capsys):
    path = previous.source / "ci/gates/floors.toml"
    floors, tables = FloorsFile(path), read_toml(path)
    assert tables.pop("version") and not capsys.readouterr().err
    for target, table in tables.items():
        expected = tables.get(table.get("same_as"), {}) | table
        expected.pop("same_as", None)
        gated = [name for name in names_for(Use.TIMED) if floors.gates(target, name)]
        assert {n.partition("/")[0]: floors.find(target, n).share for n in gated} == expected


def test_the_variant_matrix_gives_the_tables_that_it_did(previous, tmp_path):
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    shutil.copy(previous.source / "ci/variants.toml", tmp_path / "ci")
    (tmp_path / "docs").mkdir()
    names = ("pyproject.toml", "docs/installing.md")
    before = [(previous.source / name).read_text() for name in names]
    for name, text in zip(names, before, strict=True):
        assert '[cu13]"` |' in text or "prefillkit-cu13>=" in text
        stale = text.replace("prefillkit-cu13>=", "stale").replace('[cu13]"` |', "stale")
        (tmp_path / name).write_text(stale)
    subprocess.run([sys.executable, "-m", "ci.listings", "write"], cwd=tmp_path, check=True)
    assert [(tmp_path / name).read_text() for name in names] == before
