"""The plugin's build, as far as it goes without CANN."""

import os
import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ci.build.plugins import stage
from ci.emulators.ascend import build
from ci.emulators.cann.fake_toolkit.bisheng import clang_arguments
from ci.variants import variant_named

INSTALL_INFO = f"{platform.machine()}-linux/ascend_toolkit_install.info"
MAKE_EMPTY_OUTPUT = 'while [ "$1" != -o ]; do shift; done\n: > "$2"\n'


@pytest.fixture
def toolkit(tmp_path):
    """A CANN 9.1 whose bisheng only notes its arguments. `cann_rehearsal` compiles and links."""
    cann = tmp_path / "cann"
    files = {
        "include/acl/acl.h": "",
        INSTALL_INFO: "innerversion=V100R001\nversion=9.1.0\n",
        "bin/bisheng": '#!/bin/sh\necho "$@" >> "$0.log"\n' + MAKE_EMPTY_OUTPUT,
        "bin/skip": '#!/bin/sh\ncase "$*" in */ops/*) ;; *) exec "$@";; esac\n' + MAKE_EMPTY_OUTPUT,
    }
    for name, text in files.items():
        (cann / name).parent.mkdir(parents=True, exist_ok=True)
        (cann / name).write_text(text)
        (cann / name).chmod(0o755)
    return cann


def build_wheel(variant, cann, folder):
    source = stage(variant_named(variant), build.ROOT, folder / "source")
    settings = {
        "cmake.build-type": "Debug",
        "cmake.define.CMAKE_CXX_COMPILER_LAUNCHER": str(cann / "bin/skip"),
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
    (toolkit / INSTALL_INFO).rename(toolkit / INSTALL_INFO.replace("toolkit", "all_cann"))
    message = " ".join(build_wheel("cann90", toolkit, tmp_path).stderr.split())
    assert f"This plugin is for CANN 9.0, but {toolkit} is 9.1." in message
    assert not list(tmp_path.glob("*.whl"))


def test_bisheng_gets_the_device_code_and_the_link(toolkit, tmp_path):
    done = build_wheel("cann91", toolkit, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    *devices, link, aclnn_link = calls = (toolkit / "bin/bisheng.log").read_text().splitlines()
    operators = [path.parents[1].name for path in build.ROOT.glob("ops/*/ascend/device.cpp")]
    assert len(devices) == len(operators)
    for call in calls:
        clang_arguments(call.split())
        (prefix,) = re.findall(r"--gcc-toolchain=(\S+)", call)
        assert any(Path(prefix).glob("lib*/gcc/*/*/crtbeginS.o"))
    for device in devices:
        assert "-xcce" in device and "device.cpp" in device
        assert device.index(f"-I{build.pto_include()}") < device.index(f"-I{toolkit}")
    objects = (f"{name}.o" for name in operators)
    for word in ("--cce-fatobj-link", *objects, "exports.map", "-lruntime", "-lstdc++", "-z,defs"):
        assert word in link and word in aclnn_link
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        for name in ("libprefillkit_ascend.so", "opp/op_api/lib/libcust_opapi.so"):
            assert f"prefillkit_cann91/{name}" in wheel.namelist()
        (name,) = (name for name in wheel.namelist() if name.endswith("LICENSE-CANN-PTO"))
        licence = wheel.read(name)
    assert b"Copyright (c) 2025 Huawei" in licence and b"3.3 Distribution Restrictions" in licence
