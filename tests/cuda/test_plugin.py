"""The plugin wheel and its staged source tree."""

import subprocess
from importlib import metadata

import pytest

from ci.build.plugins import stage
from ci.environments import ROOT
from ci.variants import variant_named


def test_the_wheel_holds_one_library_and_both_licences(build):
    names = {file.name for file in metadata.files(f"prefillkit-{build.variant.name}")}
    assert {"libprefillkit_cuda.so", "LICENSE", "LICENSE-NVIDIA-CUDA"} <= names
    assert not [name for name in names if name.endswith((".cu", ".cuh", ".h"))]


def test_the_library_exports_only_the_c_abi_and_needs_no_cuda_library(build):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", build.library], text=True)
    assert {line.split()[-1][:3] for line in symbols.splitlines()} == {"pk_"}
    assert "libcuda" not in subprocess.check_output(["ldd", build.library], text=True)


def test_staging_replaces_only_what_it_staged(build, tmp_path):
    staged = stage(build.variant, ROOT, tmp_path / "staged")
    (staged / "ops" / "stale.cu").touch()
    assert not (stage(build.variant, ROOT, staged) / "ops" / "stale.cu").exists()
    with pytest.raises(ValueError, match="holds other files"):
        stage(build.variant, ROOT, tmp_path)
    assert (staged / "pyproject.toml").exists()


def test_only_plugins_are_staged(tmp_path):
    with pytest.raises(ValueError, match="cpu is the core wheel"):
        stage(variant_named("cpu"), ROOT, tmp_path)
