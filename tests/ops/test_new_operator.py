"""An operator is one folder. docs/architecture.md walks through the one that this adds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from prefillkit.ops.runtime.library.cpu import CpuBackend

ROOT = Path(__file__).parents[2]
PROGRAM = """
import pytest, torch
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.scale import reference, scale

for level in CpuBackend().isas():
    with route_cpu_tensors(CpuBackend(level)):
        for x in torch.randn(3, 70001).bfloat16():
            assert torch.equal(scale(x, 3.0), reference.scale(x, 3.0))
assert scale(x.to("meta"), 3.0).shape == x.shape

with route_cpu_tensors(CpuBackend(path=EARLIER)), pytest.raises(ValueError, match="lacks .* scale"):
    scale(x, 3.0)
"""


def test_one_new_folder_is_built_and_called(tmp_path):
    package = tmp_path / "prefillkit"
    shutil.copytree(ROOT / "src/prefillkit", package)
    for folder in ("ops", "models"):
        shutil.copytree(ROOT / folder, package / folder)
    shutil.copy(ROOT / "CMakeLists.txt", package)
    shutil.copytree(Path(__file__).with_name("new_operator"), package / "ops", dirs_exist_ok=True)

    tree, cmake = tmp_path / "build", [sys.executable, "-m", "cmake"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in (
        [*cmake, "-S", package, "-B", tree, "-GNinja", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"],
        [*cmake, "--build", tree],
        [*cmake, "--install", tree, "--prefix", tmp_path],
        [sys.executable, "-c", f"EARLIER = {str(CpuBackend().path)!r}{PROGRAM}"],
    ):
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
