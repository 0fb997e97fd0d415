"""bisheng refuses a call from device code to a host function, and the reverse. The emulators
compile everything for the host, so they cannot tell. Clang's CUDA mode has the same rule."""

import argparse
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

from ...toolchains import pto_include
from ..ascend.build import ROOT, compiler

_CORES = ("__DAV_CUBE__", "__DAV_VEC__")
_FLAGS = [
    *("-xcuda", "--cuda-host-only", "-nocudainc", "-nocudalib", "-fsyntax-only", "-std=c++17"),
    *("-fdelayed-template-parsing", "-fno-caret-diagnostics"),
    *("-Xclang", "-fcuda-allow-variadic-functions"),
    # Unlike CUDA, bisheng gives the device neither constexpr functions nor lambdas unasked. Clang
    # has a switch for the first. The second it can only point out, as something that C++98 lacks.
    *("-Xclang", "-fno-cuda-host-device-constexpr", "-Wc++98-compat"),
    f"-include{Path(__file__).with_suffix('.h')}",
]
_LAMBDA = re.compile(r"^(.*?): warning: lambda expressions are incompatible", re.M)


@cache
def _system_headers() -> list[str]:
    """Clang's own, but not its wrappers for CUDA, which give the device std::min and others."""
    resources = subprocess.check_output([compiler(), "-print-resource-dir"], text=True).strip()
    return ["-nobuiltininc", f"-isystem{resources}/include", f"-isystem{pto_include()}"]


def faults(source: Path, core: str) -> list[str]:
    """What is on the wrong side in `source`, as compiled for one kind of core."""
    # Clang lets a kernel have only one of the two attributes.
    text = source.read_text().replace("__global__ AICORE", "__attribute__((global))")
    headers = (*_system_headers(), f"-I{source.parent}", f"-I{ROOT}")
    done = subprocess.run(
        [compiler(), *_FLAGS, *headers, f"-D{core}", "-"],
        input=f'#line 1 "{source.name}"\n{text}',
        capture_output=True,
        text=True,
        check=False,
    )
    lambdas = (place for place in _LAMBDA.findall(done.stderr) if "/ci/emulators/" not in place)
    found = [f"{place}: error: a lambda is host code; name an AICORE function" for place in lambdas]
    if done.returncode:
        lines = done.stderr.splitlines()
        found += [line for line in lines if "error: " in line or "not viable" in line] or lines
    return found


def main() -> str | None:
    sources = sorted(ROOT.glob("ops/*/ascend/device.cpp"))
    _system_headers()  # Fetched here, not by two threads at once.
    with ThreadPoolExecutor(2) as pool:
        passes = list(product(sources, _CORES))
        found = pool.map(lambda each: faults(*each), passes)
        lines = [
            f"{source.parents[1].name}: {line}"
            for (source, _), some in zip(passes, found, strict=True)
            for line in some
        ]
    print(f"Host or device: {len(lines)} faults in {len(sources)} files, for both kinds of core")
    return "\n".join(dict.fromkeys(lines)) or None


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.exit(main())
