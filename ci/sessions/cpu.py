"""Other builds of the CPU library: sanitized, with AVX-512 modelled, and for Arm."""

import shlex
import shutil
from pathlib import Path

import nox

from ..environments import BUILD, ROOT, share_environment
from ..toolchains import conda_prefix

_EMULATORS = ROOT / "ci" / "emulators" / "cpu"
#: The tests that take another library, without the convolution's matrix, which varies only sizes.
_KERNEL_TESTS = (
    "tests/ops/test_accuracy.py",
    "tests/ops/test_causal_attention.py",
    "tests/ops/test_gated_norm.py",
    "tests/ops/test_properties.py",
    "tests/ops/test_snapshots.py",
    "tests/ops/test_sparse.py",
    "-k",
    "not matrix or tp16",
)
#: Every edge and every bad index. ASan's shadow of the far layouts' 4 GiB takes it too long.
_SHORT_TESTS = (
    "tests/ops/test_accuracy.py",
    "tests/ops/test_properties.py",
    "tests/ops/test_sparse.py",
    "-k",
    "test_case and not matrix and not far or stay_in_bounds",
    "-n2",
)


def _build(session: nox.Session, name: str, **settings: object) -> Path:
    folder = BUILD / name
    options = (f"-D{key}={value}" for key, value in settings.items())
    session.run("cmake", "-S", ROOT, "-B", folder, "-GNinja", *options, silent=True)
    session.run("cmake", "--build", folder, silent=True)
    return folder / "libprefillkit_cpu.so"


def _runtime_library(session: nox.Session, compiler: str | Path, name: str) -> Path:
    answer = session.run(compiler, f"-print-file-name={name}", external=True, silent=True)
    return Path(str(answer).strip())


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run the CPU kernels' tests under ASan and UBSan, or with `-- --short` some. Needs GCC."""
    share_environment(session)
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    library = _build(session, "sanitize", CMAKE_CXX_COMPILER="g++", CMAKE_CXX_FLAGS_RELEASE=flags)
    # Python is not built with ASan, so its runtime and the C++ one that it wraps must load first.
    runtimes = (
        str(_runtime_library(session, "g++", name)) for name in ("libasan.so", "libstdc++.so")
    )
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    # Threads that spin would take the cores from the other worker.
    env["GOMP_SPINCOUNT"] = "0"
    others = [argument for argument in session.posargs if argument != "--short"]
    tests = (*(_SHORT_TESTS if "--short" in session.posargs else _KERNEL_TESTS), *others)
    session.run("pytest", "-q", f"--cpu-library={library}", "--capture=sys", *tests, env=env)


@nox.session
def avx512(session: nox.Session) -> None:
    """Run the AVX-512 and AMX levels on models of their instructions. Needs only AVX2."""
    share_environment(session)
    includes = f"{_EMULATORS / 'avx512'};{conda_prefix('simde', 'simde=0.8.2') / 'include'}"
    library = _build(
        session, "avx512", PREFILLKIT_SIMULATED_AVX512=includes, CMAKE_CXX_FLAGS_RELEASE="-O1"
    )
    levels = ("--cpu-isa=avx512", "--cpu-isa=avx512bf16", "--cpu-isa=amx", "--model-amx")
    tests = ("tests/ops/test_amx.py", *_KERNEL_TESTS, *session.posargs)
    session.run("pytest", "-q", f"--cpu-library={library}", *levels, *tests)


@nox.session
def aarch64(session: nox.Session) -> None:
    """Cross-build for Arm, and run the accuracy cases under qemu through the C ABI."""
    if not (qemu := shutil.which("qemu-aarch64")):
        session.error("qemu-aarch64 is missing; on Debian or Ubuntu, install qemu-user")
    share_environment(session)
    prefix = conda_prefix("aarch64", "gxx_linux-aarch64=14", "sysroot_linux-aarch64=2.28")
    compiler = prefix / "bin" / "aarch64-conda-linux-gnu-g++"
    target = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64"}
    library = _build(session, "aarch64", CMAKE_CXX_COMPILER=compiler, **target)
    relay, root = library.with_name("relay"), prefix / "aarch64-conda-linux-gnu"
    session.run(compiler, _EMULATORS / "relay.cpp", "-o", relay, "-ldl", "-pthread", external=True)
    runtime = _runtime_library(session, compiler, "libstdc++.so.6").parent
    # The oldest processor that the wheel serves: it has only Armv8.0.
    chip = ("-cpu", "cortex-a72")
    emulator = (qemu, *chip, "-L", root / "sysroot", "-E", f"LD_LIBRARY_PATH={runtime}")
    command = shlex.join(map(str, (*emulator, relay, library)))
    session.run("pytest", "-q", "tests/aarch64", f"--relay={command}", *session.posargs)
