"""Gather the wheels that the GPU check wants, for a machine that has no network.

They are transformers, flash-linear-attention's kernels and what those need, beyond torch, Triton
and numpy. Carry the folder there, and give it to `python -m ci.gates.cuda.hardware --wheels`.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_ROOT = Path(__file__).parents[2]
#: torch's own wheels need this glibc. pip takes only the tags that it is given.
_GLIBC_MINORS = range(28, 4, -1)
#: Names the bundle's wheels, so that other files in its folder are left alone.
_LISTING = "bundle.txt"
_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def _requirements() -> list[str]:
    # Read as text, so that the machine with the network needs no torch.
    versions = (_ROOT / "models/versions.py").read_text()
    (newest,) = re.findall(r'NEWEST_TESTED = .*"(.*)"', versions)
    return [f"transformers=={newest}.*", "fla-core"]


def gather(folder: Path, python: str, machine: str) -> None:
    """Replace the folder's wheels, once all the new ones are here."""
    tags = [*(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS), "manylinux2014"]
    target = [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as draft:
        download = ("download", "--only-binary=:all:", f"--dest={draft}", *target)
        subprocess.run([*_PIP, *download, *_requirements()], check=True)
        if (listing := folder / _LISTING).exists():
            for name in listing.read_text().split():
                (folder / name).unlink(missing_ok=True)
        wheels = sorted(w for w in Path(draft).iterdir() if not w.name.startswith("numpy-"))
        for wheel in wheels:
            shutil.copy(wheel, folder)
        listing.write_text("".join(f"{wheel.name}\n" for wheel in wheels))


def wheels_in(folder: Path) -> list[Path]:
    return [folder / name for name in (folder / _LISTING).read_text().split()]


def install(folder: Path, site: Path) -> None:
    """Into `site` alone, so the machine's own packages stay as they are."""
    shutil.rmtree(site, ignore_errors=True)
    options = ("--no-index", "--no-deps", "--no-compile", "--root-user-action=ignore")
    subprocess.run([*_PIP, "install", *options, f"--target={site}", *wheels_in(folder)], check=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.gpu.bundle", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--python", default="3.12", help="that machine's (default: %(default)s)")
    parser.add_argument("--machine", choices=("x86_64", "aarch64"), default="x86_64")
    options = parser.parse_args(argv)
    try:
        gather(**vars(options))
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(str(error) if isinstance(error, OSError) else "pip failed; see above")
    sizes = [wheel.stat().st_size for wheel in wheels_in(options.folder)]
    print(f"{options.folder} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
