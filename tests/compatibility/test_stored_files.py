"""Every release's files open. Those in stored/ were written by that release, less most rows."""

import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import prefillkit
from ci import variants
from ci.gates.floors import FloorsFile
from ci.gates.report import read_report
from ci.previous_release import source_of
from ci.publish import attachments, page
from ci.toml import read_toml
from prefillkit.bench.measure import Measurement, Overhead
from prefillkit.bench.shapes import Use, names_for

HERE = Path(__file__).parent
QWEN = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
#: The families that each release patched.
RELEASES = {"367046e": QWEN, "738da84": [*QWEN, "deepseek_v4"]}
each_release = pytest.mark.parametrize("release", RELEASES)


@torch.no_grad()
def run(model, prompt):
    with torch.profiler.profile() as profile:
        logits = model(prompt).logits
    return logits, " ".join(e.name for e in profile.events() if e.name.startswith("prefillkit::"))


@each_release
def test_a_pickled_patched_model_runs_fused_and_unpatches(release, site_of, tmp_path):
    """Made afresh, because transformers does not promise to open its own earlier pickles."""
    env = os.environ | {"PYTHONPATH": str(site_of(source_of(release)))}
    command = [sys.executable, HERE / "pickle_models.py", "models.pt", *RELEASES[release]]
    subprocess.run(command, env=env, cwd=tmp_path, check=True)
    stored = torch.load(tmp_path / "models.pt", weights_only=False)
    assert len(stored) == 2 * len(RELEASES[release])
    for model, prompt, expected in stored:
        close = dict.fromkeys(("rtol", "atol"), 1e-4 if model.dtype == torch.float32 else 1e-2)
        if release == "738da84":
            # Its decoder's hook gives way to a stand-in, from this first call on.
            with torch.no_grad():
                twice = model(prompt.repeat(1, 2), position_ids=torch.arange(40)[None] % 20).logits
            torch.testing.assert_close(twice, expected.repeat(1, 2, 1), **close)
        logits, kernels = run(model, prompt)
        torch.testing.assert_close(logits, expected, **close)
        is_qwen = model.config.model_type in QWEN
        needed = ("conv1d", "gated_delta", "gated_norm") if is_qwen else ("sparse", "hyper")
        assert all(name in kernels for name in needed)
        logits, kernels = run(prefillkit.unpatch(model), prompt)
        torch.testing.assert_close(logits, expected, **close)
        assert not kernels and not any("forward" in vars(module) for module in model.modules())


def test_an_int8_model_opens_and_gives_the_logits_that_it_did():
    """Qwen3.5-MoE on random weights. Another chip may round an activation the other way."""
    folder = HERE / "stored/int8-v1"
    stored = json.loads((folder / "logits.json").read_text())
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    logits, expected = run(model, torch.tensor(stored["ids"]))[0], torch.tensor(stored["logits"])
    assert not any(report.values()) and (logits - expected).norm() < 0.02 * expected.norm()


@each_release
@pytest.mark.parametrize("gate", ["accuracy", "speed", "regression"])
def test_a_report_opens_and_is_drawn(release, gate):
    report = read_report(HERE / "stored" / release / f"{gate}.json")
    drawn = page.template().module.section(report)
    assert ("<img" if report["results"] else "not applicable") in drawn


@each_release
def test_the_rows_of_a_benchmark_have_the_fields_that_they_had(release):
    stored = json.loads((HERE / "stored" / release / "bench.json").read_text())
    for key, kind in {"results": Measurement, "calls": Overhead}.items():
        assert all(
            row.keys() <= {each.name for each in fields(kind)} for row in stored.get(key, ())
        )


@each_release
def test_a_manifest_lists_its_files(release, monkeypatch):
    folder = HERE / "stored" / release
    stored = json.loads((folder / "manifest.json").read_text())
    digests = {folder / e["name"]: e["sha256"] for e in (*stored["wheels"], stored["sdist"])}
    monkeypatch.setattr(attachments, "sha256", digests.get)
    assert attachments.published_files(folder, stored["release"]) == list(digests)


@pytest.mark.parametrize(("version", "commit"), [(1, "367046e"), (2, "1831b88"), (3, "738da84")])
def test_floors_gate_as_they_did(version, commit, capsys):
    path = source_of(commit) / "ci/gates/floors.toml"
    floors, tables = FloorsFile(path), read_toml(path)
    assert tables.pop("version") == version and not capsys.readouterr().err
    for target, table in tables.items():
        expected = tables.get(table.get("same_as"), {}) | table
        expected.pop("same_as", None)
        gated = [name for name in names_for(Use.TIMED) if floors.gates(target, name)]
        assert {n.partition("/")[0]: floors.find(target, n).share for n in gated} == expected


@each_release
def test_a_variant_matrix_gives_the_extras_that_it_did(release, monkeypatch):
    monkeypatch.setattr(variants, "_MATRIX", source_of(release) / "ci/variants.toml")
    extras = read_toml(source_of(release) / "pyproject.toml")["project"]["optional-dependencies"]
    _, *plugins = variants.all_variants().values()
    assert plugins and variants.all_machines() and variants.supported_ends()
    assert all(extras[each.name] == [f"{each.project}>=0.1", *each.requires] for each in plugins)
