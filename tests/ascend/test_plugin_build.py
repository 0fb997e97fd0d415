"""The plugin's build, as far as it goes without CANN."""

import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ci.emulators.ascend import build
from ci.plugins import stage
from ci.variants import variant_named


@pytest.fixture
def toolkit(tmp_path):
    """A stand-in for CANN 9.1, whose bisheng only notes its arguments and makes an empty file."""
    cann = tmp_path / "cann"
    shutil.copytree(build.HERE / "acl", cann / "include/acl")
    files = {
        f"{platform.machine()}-linux/ascend_toolkit_install.info": "version=9.1.0\n",
        "bin/bisheng": '#!/bin/sh\necho "$@" >> "$0.log"\n'
        'while [ "$1" != -o ]; do shift; done\n: > "$2"\n',
    }
    for name, text in files.items():
        (cann / name).parent.mkdir()
        (cann / name).write_text(text)
    (cann / "bin/bisheng").chmod(0o755)
    return cann


def build_wheel(variant, cann, folder):
    source = stage(variant_named(variant), build.ROOT, folder / "source")
    settings = {
        "cmake.build-type": "Debug",
        "cmake.define.PREFILLKIT_PTO_INCLUDE": str(build.pto_include()),
    }
    program = f"import scikit_build_core.build as b; b.build_wheel('..', {settings!r})"
    environment = os.environ | {
        "ASCEND_HOME_PATH": str(cann),
        "CXX": build.compiler(),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
    }
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)


def test_there_is_no_wheel_without_bisheng(toolkit, tmp_path):
    (toolkit / "bin/bisheng").unlink()
    assert "its compiler, bisheng" in build_wheel("cann91", toolkit, tmp_path).stderr
    assert not list(tmp_path.glob("*.whl"))


def test_there_is_no_wheel_for_another_cann(toolkit, tmp_path):
    assert "This plugin is for CANN 9.0" in build_wheel("cann90", toolkit, tmp_path).stderr
    assert not list(tmp_path.glob("*.whl"))


def test_bisheng_gets_the_device_code_and_the_link(toolkit, tmp_path):
    done = build_wheel("cann91", toolkit, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    *devices, link = (toolkit / "bin/bisheng.log").read_text().splitlines()
    assert len(devices) == 2
    for device in devices:
        assert "-xcce" in device and "device.cpp" in device
        assert device.index(f"-I{build.pto_include()}") < device.index(f"-I{toolkit}")
    objects = ("conv1d_qkv.o", "gated_delta.o")
    for word in ("--cce-fatobj-link", *objects, "exports.map", "-lascendcl", "-lruntime"):
        assert word in link
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "prefillkit_cann91/libprefillkit_ascend.so" in wheel.namelist()
        (notice,) = (name for name in wheel.namelist() if name.endswith("LICENSE-CANN-PTO"))
        assert b"CANN Open Software License" in wheel.read(notice)
