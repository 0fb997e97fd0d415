import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from prefillkit import cli
from prefillkit.bench import command, shapes
from prefillkit.bench.measure import Measurement
from prefillkit.bench.shapes import Use
from prefillkit.ops.causal_attention.workloads import Attention
from prefillkit.ops.linear.workloads import Linear
from prefillkit.ops.runtime.gating import workload
from prefillkit.ops.runtime.gating.uses import shape
from prefillkit.ops.runtime.library.cpu import CpuBackend

ROOT = Path(__file__).parent.parent
SIZES = {
    "delta": ([70, 5], 1, 2),
    "update": ([1, 1], 1, 2),
    "conv": ([9, 2], 1, 2),
    "quant": ([128], 64),
    "norm": (3, 40),
}
SMALL = {
    f"{key}/small": shape(Use.TIMED, each.kind, *sizes)
    for name, each in shapes.SHAPES.items()
    if (sizes := SIZES.get((key := name.partition("/")[0]).removesuffix("_backward")))
}
TINY = {name: shapes.SHAPES[name] for name in shapes.names_for(Use.TINY)}


def test_the_quickstart_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert "[1, 2048, 24, 128]" in capsys.readouterr().out


def test_the_subpackages_load_on_first_use():
    script = (
        "import sys, prefillkit; assert 'prefillkit.distributed' not in sys.modules;"
        "assert not any(n.endswith(('cases', 'workloads', '.gating')) for n in sys.modules);"
        "prefillkit.distributed.parallelize, prefillkit.compat.causal_conv1d_fn;"
        "assert not hasattr(prefillkit, 'other')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_doctor_names_the_level_in_use(capsys):
    assert cli.main(["doctor"]) == 0
    assert re.search(rf"cpu +{CpuBackend().isa}, threads", capsys.readouterr().out)


@pytest.mark.parametrize(("version", "warned"), [("5.27.3", False), ("5.2.0", True)])
def test_doctor_says_when_transformers_is_another_release(version, warned, monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", lambda package: version)
    assert cli.main(["doctor"]) == 0
    assert ("patch and parallelize need 5.17 or later" in capsys.readouterr().out) == warned


@pytest.mark.parametrize(
    ("isa", "status", "text"),
    [
        ("portable", 0, "portable, threads"),
        ("avx9", 1, "PROBLEM: cpu backend: PREFILLKIT_CPU_ISA is 'avx9'"),
    ],
)
def test_the_variable_forces_a_level(isa, status, text):
    env = os.environ | {"PREFILLKIT_CPU_ISA": isa}
    run = subprocess.run(
        [sys.executable, "-m", "prefillkit", "doctor"], env=env, capture_output=True, text=True
    )
    assert run.returncode == status and text in run.stdout


def test_bench_writes_a_table_json_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shapes, "SHAPES", SMALL | TINY)
    monkeypatch.setattr(command, "_ROUNDS", 1)
    monkeypatch.setattr(command, "warm_heap", lambda: None)
    monkeypatch.setenv("COLUMNS", "100")
    data, plot = tmp_path / "bench.json", tmp_path / "bench.png"
    assert cli.main(["bench", "--all", "--json", str(data), "--plot", str(plot)]) == 0
    printed = capsys.readouterr().out
    assert "share of limit" in printed and "vs torch.add" in printed
    report = json.loads(data.read_text())
    assert (report["format"], report["version"]) == ("prefillkit-bench", 1)
    assert [result["workload"] for result in report["results"]] == list(SMALL)
    assert [call["workload"] for call in report["calls"] if call["times_add"] > 0] == list(TINY)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("share", "explained"), [(0.9, False), (1.1, True)])
def test_a_share_over_the_limit_is_explained_for_any_operator(share, explained):
    caption = command._table("", [Measurement("conv/any", 1, 1, "copy", share)]).caption
    assert (caption is not None and "passes 100%" in caption) == explained


@pytest.mark.parametrize(
    "threads", ["0", "-1", "1.5", "", "100000", "99999999999", "9" * 5000], ids=lambda t: t[:12]
)
def test_an_absurd_thread_count_is_refused_in_a_line(threads, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["bench", f"--threads={threads}"])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and len(line) < 400
    assert "--threads" in line and f"from 1 to {cli._MOST_THREADS}" in line


@pytest.mark.parametrize("option", [["--json", "no/such/folder.json"], ["--plot", "plot.doc"]])
def test_bench_refuses_an_output_before_it_measures(option, capsys):
    assert cli.main(["bench", *option]) == 2
    captured = capsys.readouterr()
    assert option[1] in captured.err and not captured.out


@pytest.mark.parametrize("name", SMALL | TINY)
def test_a_baseline_computes_what_the_operator_does(name, monkeypatch):
    monkeypatch.setattr(shapes, "SHAPES", SMALL | TINY)
    ours, plain = (shapes.build(name, torch.device("cpu")) for _ in range(2))
    leaves = map(torch.utils._pytree.tree_leaves, (ours.run(), plain.plain()))
    results = ([t.float() for t in each if t is not None] for each in leaves)
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    ("level", "vnni", "amx", "expected"),
    [
        ("avx512bf16", True, False, "int8 matmul"),
        ("avx512", True, True, "fp32 matmul / 4"),
        ("avx512", False, False, "fp32 matmul"),
        ("avx2", True, False, "fp32 matmul"),
    ],
)
def test_an_int8_kernels_limit_is_in_its_own_arithmetic(level, vnni, amx, expected, monkeypatch):
    monkeypatch.setattr(CpuBackend, "isa", level)
    monkeypatch.setattr(workload, "has_vnni", lambda: vnni)
    monkeypatch.setattr(workload, "has_amx", lambda: amx)
    monkeypatch.setattr(workload, "_CPU_SIZE", 32)
    cpu = torch.device("cpu")
    for each in (Linear("int8", 2, 64, 64, cpu), Attention(4, 4, (1, 1), cpu, int8=True)):
        assert each.limit().name == expected
    # FP4 is stored in the same dtype, and multiplies in floats.
    assert Linear("fp4", 2, 64, 64, cpu).limit().name in ("bf16 matmul", "fp32 matmul")
