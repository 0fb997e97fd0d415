"""A substitute for the manylinux image, made from conda-forge packages alone and without root."""

import tarfile
import tempfile
from pathlib import Path

from ..steps import run
from ..toolchains import install
from ..variants import Machine

#: Where cibuildwheel looks for the Python that builds, and for the one that runs its helpers.
_PYTHON = Path("/opt/python/cp311-cp311")
_HELPER_PYTHON = Path("/opt/python/cp39-cp39")
_PACKAGES = ("python=3.11", "pip", "bash", "coreutils", "tar", "which")
#: What a manylinux program may expect of the system, beyond glibc.
_SYSTEM_LIBRARIES = ("libgcc_s.so.1", "libstdc++.so.6", "libz.so.1")


def _lay_out(root: Path, machine: Machine) -> None:
    def inside(path: Path | str) -> Path:
        return root / Path(path).relative_to("/")

    install(inside(_PYTHON), *_PACKAGES, machine.sysroot, runs_at=_PYTHON)
    # The compiler's sysroot is a whole glibc, and serves as the system's.
    glibc = _PYTHON / machine.triple / "sysroot" / "lib64"
    links = {
        _HELPER_PYTHON: _PYTHON,
        **dict.fromkeys(map(Path, ("/bin", "/usr/bin")), _PYTHON / "bin"),
        **dict.fromkeys(map(Path, ("/lib", "/lib64", "/usr/lib64")), glibc),
        **{glibc / name: _PYTHON / "lib" / name for name in _SYSTEM_LIBRARIES},
        _PYTHON / "bin" / "sh": Path("bash"),
    }
    for folder in ("/etc", "/root", "/tmp", "/usr"):
        inside(folder).mkdir()
    for link, target in links.items():
        inside(link).unlink(missing_ok=True)
        inside(link).symlink_to(target)
    inside("/etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    inside("/etc/group").write_text("root:x:0:\n")


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member


def import_base_image(tag: str, machine: Machine) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root, archive = Path(scratch) / "root", Path(scratch) / "root.tar"
        _lay_out(root, machine)
        with tarfile.open(archive, "w") as tar:
            tar.add(root, ".", filter=_owned_by_root)
        run("docker", "import", "--change=ENV PATH=/usr/bin LANG=C.UTF-8", archive, tag)
