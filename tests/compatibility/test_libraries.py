"""Each side of the C ABI from the previous release, against the other side from this checkout."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates.accuracy import judge
from ci.gates.cases import all_cases
from ci.gates.targets import Target
from ci.previous_release import PLUGIN
from prefillkit import ops
from prefillkit.ops.gated_norm import gated_norm
from prefillkit.ops.runtime.library.cuda import CudaBackend
from prefillkit.ops.runtime.library.plugins import find_plugin
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

OPS, LIBRARY = Path(ops.__path__[0]), "runtime/libprefillkit_cpu.so"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def old_ops(previous):
    return previous.site / "prefillkit" / "ops"


@pytest.mark.parametrize("headers", ["its own", "today's"])
def test_the_c_example_runs_on_this_library(previous, old_ops, headers, tmp_path):
    folder, program = old_ops if headers == "its own" else OPS, tmp_path / "example"
    options = (f"-I{folder}", f"-L{folder / 'runtime'}", "-lprefillkit_cpu", "-o", program)
    subprocess.run(["cc", previous.source / "examples/c_abi.c", *options], check=True)
    env = {"LD_LIBRARY_PATH": str(OPS / "runtime")}
    assert subprocess.check_output([program], env=env, text=True) == "10 21 32\n"


def declared(folder, header):
    command = ["cc", "-xc", "-", f"-I{folder}"]
    source = {"input": f'#include "{header}"\n', "text": True}
    subprocess.run([*command, "-fsyntax-only"], **source, check=True)
    text = subprocess.check_output([*command, "-E", "-P", "-dD"], **source)
    return set(re.findall(r"\b(?:pk|PK)_\w+", text))


def test_every_header_is_where_it_was_and_declares_what_it_did(old_ops):
    headers = [path.relative_to(old_ops) for path in old_ops.glob("*/abi.h")]

    assert headers
    for header in (*headers, "runtime/cpu_abi.h"):
        assert not declared(old_ops, header) - declared(OPS, header), header


def test_the_library_takes_the_previous_structs(previous, tmp_path):
    """That release's Python fills them in, and its accuracy gate judges the results."""
    shutil.copytree(previous.site, tmp_path, dirs_exist_ok=True)
    shutil.copy(OPS / LIBRARY, tmp_path / "prefillkit/ops" / LIBRARY)
    program = (
        "from ci.gates.accuracy import main\n"
        "for only in 'conv/history-*', 'conv/verify', 'chunk/pad*', 'update/verify*', 'quant/n*':\n"
        "    assert main(['--only', only]) == 0"
    )
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{previous.source}"}
    subprocess.run([sys.executable, "-c", program], env=env, cwd=tmp_path, check=True)


@pytest.fixture
def gpu(previous):
    """The installed plugin's PTX and host code, loaded as the core loads a plugin."""
    plugin = find_plugin(PLUGIN)
    assert plugin.load(CudaBackend).name == "cuda"
    assert plugin.version == next(previous.site.glob("*.whl")).name.split("-")[1]
    return plugin.load(lambda _: EmulatedGpu(previous.plugin, H100, Mode.BOUNDS_ONLY))


@pytest.fixture
def previous_cases(previous, monkeypatch):
    """They call only the public functions, here this checkout's."""
    package = ModuleType("previous_gates")
    package.__path__ = [str(previous.source / "ci" / "gates")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module("previous_gates.cases").all_cases()


def emulated(cases):
    fits = (c for c in cases if {feature.name for feature in c.needs} <= {"FP8"})
    return [case for case in fits if "/matrix/" not in case.name and 0 < case.cost <= 100_000]


def test_the_previous_plugin_serves_its_operators(previous_cases, gpu):
    served = emulated(previous_cases)
    for case in served:
        with Target("previous", gpu, CPU).running():
            assert case.prepare()(CPU) <= 1, case.name
    assert len({case.operator for case in served}) >= 4 and gpu.launches


def test_a_later_case_is_served_rightly_or_asks_for_an_upgrade(previous_cases, gpu):
    known = {case.name for case in previous_cases}
    for case in emulated(case for case in all_cases() if case.name not in known):
        result = judge(case, case.prepare(), Target("previous", gpu, CPU))
        assert result.status == "passed" or "; upgrade it" in result.detail, result


def test_an_operator_that_the_previous_plugin_lacks_asks_for_an_upgrade(previous, gpu):
    if (previous.source / "ops/gated_norm/cuda").is_dir():
        pytest.skip("the previous plugin has every CUDA operator")
    x = torch.ones(1, 8)
    with route_cpu_tensors(gpu), pytest.raises(ValueError, match="pip install -U prefillkit-cu13"):
        gated_norm(x, None, x, 0.0, 0.0)
