"""The everyday sessions: tests and lint."""

import re
from pathlib import Path

import nox

from ..environments import ROOT, install_project, share_environment
from ..toolchains import conda_prefix

_NATIVE_SOURCES = ("*.h", "*.hpp", "*.c", "*.cpp", "*.cu", "*.cuh")
_VERSION_SENSITIVE_TESTS = (
    "tests/test_compat.py",
    "tests/test_compat_gradients.py",
    "tests/test_patch.py",
    "tests/models/linear",
    "tests/models/test_same_values.py",
    "tests/models/patching",
    "tests/models/qwen3_5",
    "tests/models/prefixes",
    "tests/models/quantizing",
    "tests/models/deepseek_v4/test_layers.py",
    "tests/ops/test_torch_library.py",
    "tests/ops/test_replay.py",
    "tests/ops/test_gradients.py",
    "tests/ops/test_quant_inputs.py",
    "tests/distributed/test_qwen3_5.py",
    "tests/distributed/test_loading_qwen3_5.py",
    "tests/distributed/test_deepseek_v4.py",
)


def _install_references(session: nox.Session) -> None:
    # flash-linear-attention is only read as an independent reference, so it needs no GPU packages.
    # If it could be imported, transformers 5.17 would send CPU tensors to Triton.
    session.install("--quiet", "--no-deps", "--target=.nox/references", "fla-core")


def _pytest(session: nox.Session, *arguments: str) -> None:
    """On two workers, unless the arguments say otherwise. Threads that spin would starve them."""
    workers = ("-n2", "--dist=loadfile")
    session.run("pytest", *workers, *arguments, env={"GOMP_SPINCOUNT": "0"})


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on every instruction set that this machine has. Arguments go to pytest."""
    share_environment(session)
    _install_references(session)
    # Into a pipe, Python would hold the progress back.
    session.env["PYTHONUNBUFFERED"] = "1"
    _pytest(session, *session.posargs)


@nox.session
def oldest(session: nox.Session) -> None:
    """Run the tests that lean on torch and transformers, on the oldest of each that is allowed."""
    project = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
    allowed = (*project["dependencies"], *project["optional-dependencies"]["transformers"])
    pins = [
        f"{floor[1]}=={floor[2]}"
        for requirement in allowed
        if (floor := re.match(r"(torch|transformers)>=([\d.]+)", requirement))
    ]
    constraints = Path(session.create_tmp()).absolute() / "oldest.txt"
    constraints.write_text("\n".join(pins))
    session.env["UV_CONSTRAINT"] = constraints.as_uri()
    install_project(session, "test")
    _install_references(session)
    session.log(f"testing on {' and '.join(pins)}")
    _pytest(session, "-q", *(session.posargs or _VERSION_SENSITIVE_TESTS))


@nox.session
def newest(session: nox.Session) -> None:
    """Run the same tests on the newest torch and transformers, be they pre-releases."""
    install_project(session, "test")
    _install_references(session)
    # Apart, so that no other package holds them back. Naming a pre-release admits the others.
    upgrades = ("--upgrade-package=torch", "--upgrade-package=transformers")
    session.install(*upgrades, "torch>=0a0", "transformers>=0a0")
    session.run("uv", "pip", "show", "torch", "transformers")
    _pytest(session, "-q", *(session.posargs or _VERSION_SENSITIVE_TESTS))


@nox.session
def lint(session: nox.Session) -> None:
    """Check formatting, lint, types, and the direction of imports and includes."""
    share_environment(session)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    sources = session.run(*listing, *_NATIVE_SOURCES, external=True, silent=True, log=False)
    files = str(sources).split("\0")[:-1]
    session.log(f"clang-format on {len(files)} files")
    session.run("clang-format", "--dry-run", "--Werror", *files, log=False)
    actionlint = conda_prefix("actionlint", "actionlint=1.7.12") / "bin" / "actionlint"
    session.run(actionlint, *sorted(ROOT.glob(".github/workflows/*.yml")), external=True)
    session.run("zizmor", "--offline", "--quiet", ".github")
    session.run("python", "-m", "ci.includes")
    session.run("lint-imports", "--no-cache")
    packages = ("-p", "prefillkit", "-p", "_prefillkit_vllm", "-p", "ci")
    session.run("mypy", "--strict", *packages, "-m", "noxfile")
    session.run("mypy", "--strict", "benchmarks", "examples")
