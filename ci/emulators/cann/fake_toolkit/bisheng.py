"""A strict fake of CANN's compiler: bisheng.py CLANG SYSROOT ARGUMENT...

bisheng is a Clang, and is called as `clang`, not `clang++`. So what is not CCE's goes to a real
Clang, which rejects unknown flags, picks its own GCC and links no libstdc++ unasked.

Like bisheng, this puts a device program into the object's .aicore_binary section, and launches it
through libruntime. But the program is for the host: the kernels on Huawei's CPU simulator.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

LABEL = "Made by prefillkit's fake of bisheng. It cannot run on an NPU."
_EMULATOR = Path(__file__).parents[2] / "ascend"
_CORES = {"cube": "-D__DAV_CUBE__", "vector": "-D__DAV_VEC__"}
_ARCHITECTURE = "--cce-aicore-arch=dav-c220"
_FAT_LINK = "--cce-fatobj-link"
_CCE_BACKEND_OPTION = re.compile(r"-cce-aicore-(function-)?stack-size=0x[0-9a-f]+")
#: Its linker, cce-ld, lacks the first. The others came after Clang 15, which bisheng is.
_REJECTED = re.compile(r".*--dependency-file.*|--gcc-install-dir=.*|-std=(c|gnu)\+\+2[36c]")
_LAUNCH = re.compile(r"^void (launch_\w+)\(const (\w+)& plan, void\* stream\)", re.M)


class RejectedError(Exception):
    """The real compiler would refuse this, or is not known to take it."""


def clang_arguments(arguments: Sequence[str]) -> list[str]:
    """What is left for Clang, once CCE's own arguments are checked."""
    compiles = "-xcce" in arguments
    if compiles and _ARCHITECTURE not in arguments:
        raise RejectedError(f"a kernel for both kinds of core needs {_ARCHITECTURE}")
    left, words = [], iter(arguments)
    for word in words:
        if word == "-mllvm":
            if not _CCE_BACKEND_OPTION.fullmatch(option := next(words, "")):
                raise RejectedError(f"unknown command line argument '{option}'")
        elif word in ("-xcce", _ARCHITECTURE, _FAT_LINK):
            continue
        elif word.startswith("--cce-") or _REJECTED.fullmatch(word):
            raise RejectedError(f"unsupported option '{word}'")
        else:
            left.append(word)
    if not compiles and _FAT_LINK not in arguments:
        for path in (Path(word) for word in left if word.endswith(".o")):
            if path.exists() and LABEL.encode() in path.read_bytes():
                raise RejectedError(f"{path} holds device code, which needs {_FAT_LINK}")
    return left


def _take(arguments: list[str], flag: str) -> Path:
    place = arguments.index(flag)
    del arguments[place]
    return Path(arguments.pop(place))


def _device_half(launches: Sequence[tuple[str, str]]) -> str:
    text = '#include "launch.h"\n#include "machine.h"\nnamespace pk::ascend {\n'
    for name, plan in launches:
        text += f"""
        void cube_{name}(const {plan}&, void*);
        void vector_{name}(const {plan}&, void*);
        extern "C" [[gnu::visibility("default")]] const char* run_{name}(const {plan}* plan) {{
          static std::string problem;
          problem = emulator::run_blocks(plan->blocks, [&] {{ cube_{name}(*plan, nullptr); }},
                                         [&] {{ vector_{name}(*plan, nullptr); }});
          return problem.c_str();
        }}"""
    return text + "}"


def _host_half(launches: Sequence[tuple[str, str]], program: Path) -> str:
    text = f"""#include "launch.h"
    asm(R"(.pushsection .aicore_binary, "a"
           program: .incbin "{program}"
           program_end: .asciz "{LABEL}"
           .popsection)");
    extern "C" [[gnu::visibility("hidden")]] const char program[], program_end[];
    extern "C" void rtKernelLaunch(const char*, const char*, const char* name, const void* plan);
    """
    for name, plan in launches:
        text += f"""
        void pk::ascend::{name}(const {plan}& plan, void*) {{
          rtKernelLaunch(program, program_end, "run_{name}", &plan);
        }}"""
    return text


def _compile(clang: Sequence[str], flags: list[str], scratch: Path) -> None:
    source, output = _take(flags, "-c"), _take(flags, "-o")
    text = source.read_text()
    launches = _LAUNCH.findall(text)

    def run(*arguments: str | Path, code: str = "") -> None:
        includes = (f"-I{source.parent}", f"-I{_EMULATOR}")
        command = [*clang, *flags, *includes, *map(str, arguments)]
        subprocess.run(command, input=code, text=True, check=True)

    simulated = ("-std=c++20", "-O1", "-w", "-fvisibility=hidden", "-fno-strict-aliasing")
    objects = [scratch / f"{core}.o" for core in _CORES]
    for path, (core, macro) in zip(objects, _CORES.items(), strict=True):
        code = re.sub(r"<<<.*?>>>", "", text).replace("void launch_", f"void {core}_launch_")
        run(*simulated, macro, "-includesimulator.h", "-xc++", "-c", "-", "-o", path, code=code)
    program = scratch / "program"
    link = ("-shared", "-s", "-pthread", "-Wl,-z,defs,--gc-sections,--exclude-libs,ALL")
    inputs = (*objects, _EMULATOR / "machine.cpp")
    rest = ("-xc++", "-", "-lstdc++", "-lm")
    run(*simulated, *link, *inputs, *rest, "-o", program, code=_device_half(launches))
    run("-xc++", "-c", "-", "-o", output, code=_host_half(launches, program))


def main(clang: str, sysroot: str, *arguments: str) -> str | int:
    command = [clang, "--no-default-config", f"--sysroot={sysroot}"]
    try:
        flags = clang_arguments(arguments)
        if "-xcce" not in arguments:
            return subprocess.run([*command, *flags], check=False).returncode
        with tempfile.TemporaryDirectory() as scratch:
            _compile(command, flags, Path(scratch))
    except RejectedError as error:
        return f"bisheng: error: {error}"
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
