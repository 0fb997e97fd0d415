"""An operator is one folder. docs/architecture.md walks through the one that this adds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = """
import itertools, json, time
from ci.gates import accuracy, speed
from prefillkit import cli
from prefillkit.bench import shapes
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.scale import workloads

def gates():
    return [gate.main(["--only", "scale/*"]) for gate in (accuracy, speed)]

# Each reading is a tick later, so nothing is timed.
time.perf_counter = (ticks := itertools.count()).__next__
assert gates() == [0, 0]
shapes.SHAPES = {name: shapes.SHAPES[name] for name in workloads.SHAPES}
assert cli.main(["bench", "--json", "bench.json"]) == 0
assert [r["workload"] for r in json.load(open("bench.json"))["results"]] == ["scale/4K"]

def wrong_and_slow(backend, entry, args, context, launch=CpuBackend.launch):
    args.factor += len(list(itertools.islice(ticks, 9)))
    launch(backend, entry, args, context)

CpuBackend.launch = wrong_and_slow
assert gates() == [1, 1]
"""


def test_one_new_folder_is_built_gated_and_benchmarked(tmp_path):
    package = tmp_path / "prefillkit"
    shutil.copytree(ROOT / "src/prefillkit", package)
    for folder in ("ops", "models"):
        shutil.copytree(ROOT / folder, package / folder)
    # The other operators' kernels would only make the build long.
    for kernels in set(package.glob("ops/*/cpu")) - {package / "ops/runtime/cpu"}:
        shutil.rmtree(kernels)
    (tmp_path / "ci").symlink_to(ROOT / "ci")
    shutil.copy(ROOT / "CMakeLists.txt", package)
    shutil.copytree(Path(__file__).with_name("new_operator"), package / "ops", dirs_exist_ok=True)

    tree, cmake = tmp_path / "build", [sys.executable, "-m", "cmake"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command in (
        [*cmake, "-S", package, "-B", tree, "-GNinja", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"],
        [*cmake, "--build", tree],
        [*cmake, "--install", tree, "--prefix", tmp_path],
        [sys.executable, "-c", PROGRAM],
    ):
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
