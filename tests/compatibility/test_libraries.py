"""Each side of the C ABI from the previous release, against the other side from this checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates.accuracy import judge
from ci.gates.cases import all_cases
from ci.gates.targets import Target
from ci.previous_release import plugin_build, source_of
from prefillkit import ops
from prefillkit.ops.runtime.library.cuda import CudaBackend
from prefillkit.ops.runtime.library.plugins import find_plugin
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch import first_use
from prefillkit.ops.runtime.pytorch.entry_point import entry_points

OPS = Path(ops.__path__[0])


@pytest.mark.parametrize("headers", ["its own", "today's"])
def test_the_c_example_runs_on_this_library(headers, tmp_path):
    folder, program = source_of() / "ops" if headers == "its own" else OPS, tmp_path / "example"
    options = (f"-I{folder}", f"-L{OPS / 'runtime'}", "-lprefillkit_cpu", "-o", program)
    subprocess.run(["cc", source_of() / "examples/c_abi.c", *options], check=True)
    env = {"LD_LIBRARY_PATH": str(OPS / "runtime")}
    assert subprocess.check_output([program], env=env, text=True) == "10 21 32\n"


def declared(folder, header):
    command = ["cc", "-xc", "-", f"-I{folder}"]
    source = {"input": f'#include "{header}"\n', "text": True}
    subprocess.run([*command, "-fsyntax-only"], **source, check=True)
    text = subprocess.check_output([*command, "-E", "-P", "-dD"], **source)
    return set(re.findall(r"\b(?:pk|PK)_\w+", text))


def test_every_header_is_where_it_was_and_declares_what_it_did():
    old_ops = source_of() / "ops"
    public = (path for path in old_ops.glob("*/abi.h") if "pk_private_" not in path.read_text())
    headers = [path.relative_to(old_ops) for path in public]
    assert headers
    for header in (*headers, "runtime/cpu_abi.h"):
        assert not declared(old_ops, header) - declared(OPS, header), header


def test_the_library_takes_the_previous_structs(previous_site, tmp_path):
    """That release's Python fills them in, and its accuracy gate judges the results."""
    program = (
        "from ci.gates.accuracy import main\n"
        "for only in 'conv/history-*', 'conv/verify', 'chunk/pad*', 'update/verify*', 'quant/n*':\n"
        "    assert main(['--only', only]) == 0"
    )
    env = os.environ | {"PYTHONPATH": f"{previous_site}{os.pathsep}{source_of()}"}
    subprocess.run([sys.executable, "-c", program], env=env, cwd=tmp_path, check=True)


@pytest.mark.nightly
def test_the_previous_plugin_passes_the_cases_of_its_operators():
    build = plugin_build()
    plugin = find_plugin(build.variant.name)
    assert plugin.load(CudaBackend).name == "cuda"
    gpu = plugin.load(lambda _: EmulatedGpu(build, H100, Mode.BOUNDS_ONLY))
    small = (c for c in all_cases() if "/matrix/" not in c.name and 0 < c.cost <= 100_000)
    forward = (c for c in small if c.is_for("cuda") and "_backward" not in c.operator)
    served = [c for c in forward if gpu.has(entry_points()[c.operator].name)]
    # 0.4's kernel overflows in these.
    for case in (c for c in served if "fp16-state-beyond-range" not in c.name):
        result = judge(case, case.prepare(), Target("previous", gpu, torch.device("cpu")))
        assert result.status == "passed", result
    assert len({case.operator for case in served}) >= 6 and gpu.launches
    gpu.checks_first_use = True
    with route_cpu_tensors(gpu, as_device=True):
        for operator in {case.operator for case in served}:
            assert first_use.fault(entry_points()[operator], torch.device("cpu")) is None
