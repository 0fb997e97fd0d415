"""What each kernel's machine code must look like, on every architecture that ships."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...build.cuda import CudaBuild


@dataclass(frozen=True)
class Multiprocessor:
    shared_kib: int
    blocks: int
    warps: int


MULTIPROCESSORS = {
    80: Multiprocessor(164, 32, 64),
    89: Multiprocessor(100, 24, 48),
    90: Multiprocessor(228, 32, 64),
    100: Multiprocessor(228, 32, 64),
    110: Multiprocessor(228, 24, 48),
    120: Multiprocessor(100, 24, 48),
}
#: Each of four schedulers has this many registers for each lane, and hands them out in eights.
_SCHEDULERS, _LANE_REGISTERS = 4, 512
_RESERVED_SHARED_BYTES = 1024
_LEAST_SHARED_KIB = min(chip.shared_kib for chip in MULTIPROCESSORS.values())

#: Patterns of opcodes.
_LOAD, _STORE, _COPY = r"LDG\.E.*\.128", r"STG\.E.*\.128", r"LDGSTS\.E\.BYPASS.*\.128"
_STREAM, _MMA, _MATRICES, _FP8 = r"LDG\.E\.NA.*\.128", r"HMMA\.16816\.F32", "LDSM", r"F2FP.*E4M3"


@dataclass(frozen=True)
class Intent:
    #: Resident warps on a multiprocessor, and on those with the least shared memory.
    warps: int
    warps_in_least_shared: int
    #: The least number of each kind of instruction.
    instructions: Mapping[str, int]


INTENTS = {
    "quantise": Intent(16, 16, {_STREAM: 16, _STORE: 8, _FP8: 64}),
    "quantise_any": Intent(8, 8, {_FP8: 64}),
    "convolve": Intent(12, 12, {_STREAM: 4, _STORE: 4, "SHFL": 16}),
    "convolve_any": Intent(12, 12, {}),
    "prepare": Intent(12, 8, {_STREAM: 32, _MMA: 128, _STORE: 8}),
    "summarise": Intent(8, 4, {_COPY: 7, _MATRICES: 37, _MMA: 70}),
    "link": Intent(16, 16, {r"LDS.*\.128": 64}),
    "scan": Intent(8, 4, {_COPY: 12, _MATRICES: 58, _MMA: 108, _STORE: 2}),
    "update": Intent(8, 8, {_LOAD: 16, _STORE: 16}),
    "norm_narrow": Intent(32, 32, {_STREAM: 8, _STORE: 4, "SHFL": 20}),
    "norm_wide": Intent(20, 20, {_STREAM: 8, _STORE: 4, "SHFL": 10}),
    "norm_wide_any": Intent(20, 20, {}),
    "attend16": Intent(8, 4, {_COPY: 40, _MATRICES: 33, _MMA: 48, _STORE: 4}),
    "attend32": Intent(8, 4, {_COPY: 40, _MATRICES: 42, _MMA: 96, _STORE: 4}),
    "attend64": Intent(8, 8, {_COPY: 24, _MATRICES: 42, _MMA: 96, _STORE: 4}),
    "merge": Intent(16, 16, {_STREAM: 8}),
}


@dataclass(frozen=True)
class MachineCode:
    kernel: str
    architecture: int
    registers: int
    #: Stack and local memory, where spilled registers would go.
    local_bytes: int
    static_shared_bytes: int
    opcodes: Counter[str]

    def resident_warps(self, threads: int, dynamic_shared_bytes: int) -> int:
        chip, block_warps = MULTIPROCESSORS[self.architecture], threads // 32
        by_registers = _LANE_REGISTERS // (-(-self.registers // 8) * 8) * _SCHEDULERS
        shared = self.static_shared_bytes + dynamic_shared_bytes + _RESERVED_SHARED_BYTES
        by_warps = min(by_registers, chip.warps) // block_warps
        return block_warps * min(by_warps, chip.shared_kib * 1024 // shared, chip.blocks)

    def problems(self, threads: int, dynamic_shared_bytes: int) -> Iterator[str]:
        intent = INTENTS[self.kernel]
        if self.local_bytes or self._count("LDL|STL"):
            yield "it spills to local memory"
        warps = self.resident_warps(threads, dynamic_shared_bytes)
        is_small = MULTIPROCESSORS[self.architecture].shared_kib == _LEAST_SHARED_KIB
        intended = intent.warps_in_least_shared if is_small else intent.warps
        if warps < intended:
            yield f"{warps} warps are resident, expected {intended}"
        for pattern, least in intent.instructions.items():
            if self._count(pattern) < least and (pattern != _FP8 or self.architecture >= 89):
                yield f"{self._count(pattern)} instructions match {pattern}, expected {least}"

    def _count(self, pattern: str) -> int:
        return sum(count for opcode, count in self.opcodes.items() if re.match(pattern, opcode))


def kernel_name(symbol: str) -> str:
    """The function's own name in a mangled symbol such as _ZN2pk4cuda5delta4scanILi2EEE..."""
    rest, name = symbol.removeprefix("_ZN"), symbol
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:]
    return name


def read_machine_code(build: CudaBuild, architecture: int) -> Iterator[MachineCode]:
    dump = build.dump("-sass", "-res-usage", f"-arch=sm_{architecture}")
    usage = dict(re.findall(r"Function (\S+):\n(.*)", dump))
    for function in dump.split("Function : ")[1:]:
        symbol = function.split(maxsplit=1)[0]
        used = {name: int(amount) for name, amount in re.findall(r"(\w+):(\d+)", usage[symbol])}
        opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?([A-Z][\w.]*)", function)
        # From sm_90 on, a kernel's static shared memory is listed with the reserved part in it.
        reserved = _RESERVED_SHARED_BYTES if architecture >= 90 and used["SHARED"] else 0
        yield MachineCode(
            kernel_name(symbol),
            architecture,
            used["REG"],
            used["STACK"] + used["LOCAL"],
            used["SHARED"] - reserved,
            Counter(opcodes),
        )
