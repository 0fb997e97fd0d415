"""Building a variant's wheel from the sdist, in Docker or on this machine."""

import importlib.util
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..steps import run
from ..toolchains import conda_prefix, pto_include
from ..variants import Machine, Variant, all_machines, all_variants, this_machine
from .images import Images, UnavailableError
from .plugins import stage as stage_plugin
from .source import unpack_sdist
from .wheel import Wheel

#: These come with the user's CANN, and must match its driver. bisheng adds some by itself.
CANN_LIBRARIES = (
    "libascend_dump.so",
    "libascendcl.so",
    "libc_sec.so",
    "liberror_manager.so",
    "libmmpa.so",
    "libnnopbase.so",
    "libprofapi.so",
    "libruntime.so",
    "libunified_dlog.so",
)
#: Inside the unpacked project.
_BUILD_TREE = "build"


def unpack(sdist: Path, variant: Variant, folder: Path) -> Path:
    """The project that builds `variant`, made from the sdist alone."""
    core = unpack_sdist(sdist, folder)
    return stage_plugin(variant, core, folder / variant.name) if variant.is_plugin else core


def _settings(wheel: Wheel, epoch: int, compiler: Path, cuda: Path) -> dict[str, str]:
    """The environment of a build, with GCC and the CUDA toolkit in these prefixes."""
    variant, machine = wheel.variant, all_machines()[wheel.machine]
    settings = {
        "SOURCE_DATE_EPOCH": str(epoch),
        "SKBUILD_BUILD_DIR": _BUILD_TREE,
        "CMAKE_ARGS": "-DPREFILLKIT_REMOVE_RPATH=ON",
    }
    if variant.backend == "ascend":
        # bisheng links, against the runtime of the system that CANN is installed on.
        return settings
    settings["CXX"] = str(compiler / "bin" / f"{machine.triple}-g++")
    if machine != this_machine():
        settings["_PYTHON_HOST_PLATFORM"] = f"{variant.manylinux}_{machine.name}"
        settings["CMAKE_ARGS"] += (
            f" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR={machine.name}"
        )
    # Not -static-libgcc: auditwheel passes it, and then an exception aborts the process.
    settings["LDFLAGS"] = "-static-libstdc++ -Wl,--exclude-libs,ALL"
    if variant.backend == "cuda":
        settings |= {"CUDACXX": str(cuda / "bin" / "nvcc"), "CUDAHOSTCXX": settings["CXX"]}
    return settings


def _repair_command(wheel: Wheel) -> list[str]:
    platform = f"--plat={wheel.variant.manylinux}_{wheel.machine}"
    excluded = (f"--exclude={name}" for name in CANN_LIBRARIES)
    return ["auditwheel", "repair", platform, "--only-plat", *excluded]


class DockerBuilder:
    def __init__(self, bases: Mapping[str, str]) -> None:
        self.machine = this_machine()
        self._images = Images(self.machine, bases)

    def prepare(self, variant: Variant) -> str:
        if not importlib.util.find_spec("cibuildwheel"):
            raise UnavailableError("cibuildwheel needs Python 3.11 or later; try --host")
        return self._images.builder(variant)

    def compile(self, wheel: Wheel, project: Path, epoch: int) -> None:
        machine = wheel.machine
        settings = _settings(wheel, epoch, Path("/opt/compiler"), Path("/opt/cuda"))
        repair = shlex.join(_repair_command(wheel)) + " --wheel-dir={dest_dir} {wheel}"
        if wheel.variant.backend == "cuda":
            # cibuildwheel copies back whatever is in /output.
            repair += f" && mkdir -p /output && cp -r {_BUILD_TREE}/CMakeFiles /output"
        elif wheel.variant.backend == "ascend":
            # Where the build would download them to.
            shutil.copytree(pto_include(), project / _BUILD_TREE / "pto-isa")
        options = {
            "BUILD": f"cp311-manylinux_{machine}",
            f"MANYLINUX_{machine.upper()}_IMAGE": self.prepare(wheel.variant),
            "CONTAINER_ENGINE": "docker; disable_host_mount: true; create_args: --network=none",
            # The image holds the pinned build tools.
            "BUILD_FRONTEND": "build; args: --no-isolation",
            "ENVIRONMENT": " ".join(f"{k}={shlex.quote(v)}" for k, v in settings.items()),
            "REPAIR_WHEEL_COMMAND": repair,
        }
        env: dict[str, str | None] = dict.fromkeys(n for n in os.environ if n.startswith("CIBW_"))
        env |= {f"CIBW_{name}": value for name, value in options.items()}
        output = wheel.path.parent
        run(sys.executable, "-m", "cibuildwheel", f"--output-dir={output}", env=env, cwd=project)
        _keep_objects(wheel, output / "CMakeFiles")


class HostBuilder:
    """For another `machine`, it cross-compiles the core."""

    def __init__(self, machine: Machine | None = None) -> None:
        self.machine = machine or this_machine()

    def prepare(self, variant: Variant) -> str:
        crosses = self.machine != this_machine()
        if crosses and variant.is_plugin:
            raise UnavailableError(f"needs an {self.machine.name} machine")
        if variant.backend == "ascend" and not shutil.which("bisheng"):
            raise UnavailableError(
                f"bisheng is not on PATH; install CANN {variant.toolkit} and source its set_env.sh"
            )
        self._prefixes(variant)
        return f"host, cross-compiled on {this_machine().name}" if crosses else "host"

    def compile(self, wheel: Wheel, project: Path, epoch: int) -> None:
        env: dict[str, str | None] = dict.fromkeys(("CXXFLAGS", "CUDAFLAGS", "LDFLAGS"))
        env |= _settings(wheel, epoch, *self._prefixes(wheel.variant))
        plain = build_plain(project, env)
        if self.machine == this_machine():
            run(*_repair_command(wheel), f"--wheel-dir={wheel.path.parent}", plain, env=env)
        else:
            # auditwheel takes no tag of another machine. The build set it, and the audit checks it.
            wheel.path.parent.mkdir()
            shutil.move(plain, wheel.path.parent)
        _keep_objects(wheel, project / _BUILD_TREE / "CMakeFiles")

    def _prefixes(self, variant: Variant) -> tuple[Path, Path]:
        if variant.backend == "ascend":
            return Path(), Path()
        compiler = conda_prefix("gcc", *self.machine.compiler, self.machine.sysroot)
        return compiler, conda_prefix(variant.name, *variant.conda) if variant.conda else Path()


Builder = DockerBuilder | HostBuilder


def buildable(builder: Builder) -> list[Variant]:
    found = []
    for variant in all_variants().values():
        with suppress(UnavailableError):
            builder.prepare(variant)
            found.append(variant)
    return found


def build_plain(project: Path, env: Mapping[str, str | None]) -> Path:
    """A wheel for this machine alone."""
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", project, env=env)
    return next((project / "dist").glob("*.whl"))


def _keep_objects(wheel: Wheel, cmake_files: Path) -> None:
    for number, path in enumerate(sorted(cmake_files.glob("prefillkit_cuda.dir/**/*.o"))):
        wheel.objects.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, wheel.objects / f"{number}-{path.name}")
