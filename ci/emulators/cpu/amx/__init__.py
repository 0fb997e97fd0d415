"""A CPU library's `amx` level on a chip without AMX. trap.cpp says how."""

import ctypes
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

#: The opcodes that trap.cpp takes for CPUID, and for a call of `syscall`.
_TRAPS = {r"cpuid": b"\x0f\x04", r"call.*<syscall@": b"\x0f\x0a"}
_NO_OPERATION = b"\x90"


class AmxMachine:
    """Loads the model into this process, for good. It needs AVX2, and the level needs AVX-512."""

    def __init__(self, library: Path, folder: Path) -> None:
        source, self.model_path = Path(__file__).with_name("trap.cpp"), folder / "libamx_model.so"
        flags = ("-std=c++17", "-O2", "-mavx2", "-mfma", "-Wall", "-Wextra", "-shared", "-fPIC")
        subprocess.run(["c++", *flags, source, "-o", self.model_path], check=True)
        self.model = model = ctypes.CDLL(str(self.model_path))
        model.amx_model_applies.restype = model.amx_model_swap_permission.restype = ctypes.c_bool
        model.amx_model_products.restype = ctypes.c_int64
        model.amx_model_configured_threads.restype = ctypes.c_int64
        self._code = with_traps(library)
        #: A copy of `library` that sees a chip with AMX.
        self.library = self.fresh_library(folder)

    def fresh_library(self, folder: Path) -> Path:
        """Another, since each looks at the machine only once."""
        path = folder / "libprefillkit_cpu.so"
        path.write_bytes(self._code)
        return path

    @contextmanager
    def restarted(self, lack: int = 0) -> Iterator[None]:
        """As in a process that has no permission yet, on a machine with one of trap.cpp's lacks."""
        was_permitted = self.model.amx_model_swap_permission(False)
        self.model.amx_model_lacks(lack)
        try:
            yield
        finally:
            self.model.amx_model_lacks(0)
            self.model.amx_model_swap_permission(was_permitted)


def with_traps(binary: Path) -> bytes:
    """A program or library whose questions about the machine go to the model."""
    command = ["objdump", "--disassemble", "--file-offsets", "--insn-width=15", str(binary)]
    listing, code = subprocess.check_output(command, text=True), bytearray(binary.read_bytes())
    starts = re.findall(r"^(\w+) <.*> \(File Offset: 0x(\w+)\):$", listing, re.MULTILINE)
    (shift,) = {int(address, 16) - int(offset, 16) for address, offset in starts}
    for instruction, trap in _TRAPS.items():
        for address, text in re.findall(rf"\n *(\w+):\t([\w ]+)\t{instruction}", listing):
            at, size = int(address, 16) - shift, len(bytes.fromhex(text))
            code[at : at + size] = trap.ljust(size, _NO_OPERATION)
    return bytes(code)
