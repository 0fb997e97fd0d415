"""Builds libcust_opapi.so from the product's own sources and CMake file, for the simulator."""

import fcntl
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ci.emulators.ascend import EmulatedNpu
from ci.environments import BUILD, ROOT

from .headers import caller_headers


def build_package(
    name: str = "plain",
    *,
    ops: Path = ROOT / "ops",
    flags: str = "",
    programs: Sequence[Path] = (ROOT / "examples/aclnn.cpp",),
) -> Path:
    """A folder with the package in plugin/, CANN's fakes in lib64/ and `programs` in bin/."""
    folder = BUILD / "aclnn-emulator" / name
    tree, installed = folder / "tree", folder / "installed"
    settings = {
        "OPS": ops,
        "KERNELS": EmulatedNpu("simulator").path,
        "HEADERS": caller_headers(),
        "PROGRAMS": ";".join(map(str, programs)),
        "CMAKE_CXX_FLAGS": flags,
        "CMAKE_INSTALL_PREFIX": installed,
    }
    definitions = [f"-D{setting}={value}" for setting, value in settings.items()]
    cmake = [sys.executable, "-m", "cmake"]
    folder.mkdir(parents=True, exist_ok=True)
    # Parallel test workers take turns, and the later ones find nothing to do.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for step in (
            ["-GNinja", f"-S{Path(__file__).parent}", f"-B{tree}", *definitions],
            ["--build", str(tree), "--target=install", "--parallel=2"],
        ):
            subprocess.run([*cmake, *step], check=True)
    return installed


def run_program(package: Path, name: str, **environment: str) -> subprocess.CompletedProcess[str]:
    libraries = f"{package}/plugin/opp/op_api/lib:{package}/lib64"
    return subprocess.run(
        [package / "bin" / name],
        env={"LD_LIBRARY_PATH": libraries, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
