"""The sessions that compare this checkout with an earlier one, or with a slowed copy of itself."""

import json
import shutil

import nox

from ..environments import BUILD, ROOT, build_wheel, install_apart, share_environment
from ..previous_release import plugin_build, source_of
from .cuda import install_plugin

_CLEAN_RUNS = 10
_KERNEL_CALL = "call.kernel_.work("
_SLOWDOWN = """#pragma once
#include <time.h>
struct Slowdown {
  static double now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
  }
  const double start = now();
  ~Slowdown() { for (const double end = start + 1.15 * (now() - start); now() < end;); }
};
"""


@nox.session
def compatibility(session: nox.Session) -> None:
    """Run the previous release's programs and files here, and with `-- --nightly` its plugin."""
    share_environment(session)
    if "--nightly" in session.posargs:
        install_plugin(session, plugin_build(), source_of(), "90")
    tests = ("tests/compatibility", *session.posargs)
    session.run("pytest", *tests, env={"OMP_NUM_THREADS": "1"})


@nox.session
def regression_drill(session: nox.Session) -> None:
    """Require the regression gate to fail each kernel at 15% slower, and pass ten clean runs."""
    share_environment(session)
    folder = BUILD / "drill"
    shutil.rmtree(source := folder / "source", ignore_errors=True)
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so"))
    header = source / "ops/runtime/cpu/call.h"
    # The last drill left the slowed objects.
    header.touch()
    clean = build_wheel(session, source, folder / "cmake", folder / "clean")
    text = header.read_text().replace(_KERNEL_CALL, f"Slowdown(), {_KERNEL_CALL}")
    header.write_text(_SLOWDOWN + text)
    slowed = build_wheel(session, source, folder / "cmake", folder / "slowed")
    session.env["GOMP_SPINCOUNT"] = "10000"
    report = folder / "report.json"
    gate = ("python", "-m", "ci.gates.regression", f"--previous={clean}", f"--report={report}")
    install_apart(session, slowed, folder / "site")
    session.run(*gate, f"--wheel={slowed}", success_codes=[1])
    results = json.loads(report.read_text())["results"]
    if missed := [r["workload"] for r in results if r["kind"] == "kernel" and r["passed"]]:
        session.error(f"the gate passed the slowed {', '.join(missed)}")
    install_apart(session, clean, folder / "site")
    for _ in range(_CLEAN_RUNS):
        session.run(*gate, f"--wheel={clean}")
