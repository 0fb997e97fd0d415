"""Build the CUDA backend with this machine's nvcc, and check it on this machine's GPU.

It needs only torch, nvcc 12.8 or later and a C++ compiler: no network, CMake, nox or installed
prefillkit. The models need the wheels that `python -m ci.gpu.bundle` gathers, or those packages
installed. With only a few minutes on a GPU, run `--step first`.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ...build.nvcc_alone import compile_cpu_library, compile_library, lay_out
from ...gpu import bundle
from ...gpu.supervisor import Step
from ..report import GateError, clear_report

_ROOT = Path(__file__).parents[3]
_FOLDER = _ROOT / "build/gpu"
_WORKER = (sys.executable, "-m", "ci.gpu.on_gpu")
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
#: What tells the most comes first.
STEPS = (
    *("first", "graphs", "model", "deepseek", "triton", "training", "timings"),
    *(*_SANITIZERS, "accuracy"),
)
_STEP_SECONDS = 450
_SANITIZER_SLOWNESS = 3
#: The first for Blackwell. No older one has compiled these kernels.
_OLDEST_NVCC = (12, 8)
_PROBE = """import torch
if torch.cuda.is_available(): print("gpu", torch.version.cuda, *torch.cuda.get_device_capability())
"""


def find_tool(name: str) -> str | None:
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(name) or shutil.which(name, path=home / "bin")


def _find_nvcc() -> str:
    if not (nvcc := find_tool("nvcc")):
        raise GateError("nvcc is not on PATH or under CUDA_HOME; install the CUDA toolkit")
    version = subprocess.check_output([nvcc, "--version"], text=True)
    major, minor = map(int, re.findall(r"release (\d+)\.(\d+)", version)[0])
    if (major, minor) < _OLDEST_NVCC:
        raise GateError(f"{nvcc} is from CUDA {major}.{minor}; put 12.8 or later first on PATH")
    return nvcc


def _find_gpu(seconds: float) -> tuple[str, int]:
    """The plugin that torch asks for, and the architecture of its GPU."""
    command = [sys.executable, "-c", _PROBE]
    answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=seconds)
    if not (found := re.search(r"^gpu (\d+)\S* (\d+) (\d+)", answer.stdout, re.M)):
        raise GateError("torch sees no GPU. Without one, run: ci/nox -s cuda")
    if (architecture := int(found[2] + found[3])) < 80:
        raise GateError(f"the GPU is sm_{architecture}, expected sm_80 (Ampere) or later")
    return f"cu{found[1]}", architecture


def _run_step(name: str, report: Path, seconds: float, sites: Sequence[Path]) -> str:
    path = os.pathsep.join(filter(None, (*map(str, sites), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    # A mesh of one rank needs no network, and the machine may have none.
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    command, slowness = [*_WORKER, name], 1
    if name in _SANITIZERS:
        if not (sanitizer := find_tool("compute-sanitizer")):
            return "NOT RUN: compute-sanitizer is not on PATH or under CUDA_HOME"
        # torch probes the driver with calls that fail, and the library checks its own.
        only_ours = ("--kernel-name", "kns=2pk4cuda", "--report-api-errors", "no")
        command = [sanitizer, "--tool", name, "--error-exitcode", "1", *only_ours, *command]
        # In torch's large pooled blocks, most accesses out of bounds would go unseen.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        slowness = _SANITIZER_SLOWNESS
    return Step(name, report, seconds, slowness).run(command, _ROOT, environment)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.gates.cuda.hardware", description=__doc__)
    parser.add_argument("--step", action="append", choices=STEPS, help="run only these steps")
    parser.add_argument("--reports", type=Path, default=_FOLDER / "reports", metavar="DIR")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="from `python -m ci.gpu.bundle`")
    parser.add_argument(
        "--timeout",
        type=int,
        default=_STEP_SECONDS,
        metavar="SECONDS",
        help="for each step; the build counts towards the first (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    if not 1 <= options.timeout <= 86400:
        parser.error(f"--timeout is {options.timeout}, expected 1 to 86400 seconds")
    reports = {step: options.reports.absolute() / f"{step}.json" for step in options.step or STEPS}
    deadline = time.time() + options.timeout
    sites = [_FOLDER / "site"]
    try:
        nvcc, (variant, architecture) = _find_nvcc(), _find_gpu(options.timeout)
        for report in reports.values():
            clear_report(report)
        if options.wheels:
            sites.append(_FOLDER / "wheels")
            bundle.install(options.wheels, sites[-1])
        print(f"== building for sm_{architecture} with {nvcc}", flush=True)
        library = compile_library(nvcc, _ROOT / "ops", architecture, _FOLDER / "objects", deadline)
        cpu_library = compile_cpu_library(nvcc, _ROOT / "ops", _FOLDER / "cpu", deadline)
    except (GateError, OSError, subprocess.SubprocessError) as error:
        parser.error(str(error))
    # Under any other name, an installed wheel would be checked in place of this build.
    lay_out(_ROOT, sites[0], library, cpu_library, variant)

    verdicts = {}
    for step, report in reports.items():
        print(f"== {step}", flush=True)
        verdicts[step] = _run_step(step, report, deadline - time.time(), sites)
        print(f"{step:<10} {verdicts[step]}", flush=True)
        deadline = time.time() + options.timeout
    print(f"== the reports are in {options.reports}")
    for step, verdict in verdicts.items():
        print(f"{step:<10} {verdict}")
    return 0 if all(verdict.startswith("passed") for verdict in verdicts.values()) else 1


if __name__ == "__main__":
    # As an exit, so that the step's process is ended and its report written.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
