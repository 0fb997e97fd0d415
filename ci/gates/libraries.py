"""The native libraries in a wheel, and what each should export."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerSymSection
from elftools.elf.sections import SymbolTableSection

from ..build.source import ROOT
from ..build.wheel import Wheel
from ..steps import ReleaseError

ELF_MAGIC = b"\x7fELF"
ACLNN_LIBRARY = "libcust_opapi.so"


@dataclass(frozen=True)
class Library:
    name: str
    content: bytes
    elf: ELFFile
    #: What the headers say that it exports.
    declared: set[str]

    def section(self, name: str) -> bytes:
        section = self.elf.get_section_by_name(name)
        return bytes(section.data()) if section else b""

    def exports(self) -> set[str]:
        return {
            symbol.name
            for symbol in self._symbols.iter_symbols()
            if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
        }

    def unversioned_imports(self) -> Iterator[str]:
        """The system's libraries give each symbol a version, so the linker found these in none."""
        versions = self.elf.get_section_by_name(".gnu.version")
        for index, symbol in enumerate(self._symbols.iter_symbols()):
            needed = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
            if needed and not (
                isinstance(versions, GNUVerSymSection)
                and isinstance(versions.get_symbol(index)["ndx"], int)
            ):
                yield symbol.name

    @property
    def _symbols(self) -> SymbolTableSection:
        table = self.elf.get_section_by_name(".dynsym")
        assert isinstance(table, SymbolTableSection)
        return table


def declared_symbols(backend: str) -> set[str]:
    """The C ABI of the operators that have a folder for this backend, as the headers declare it."""
    headers = [folder.parent / "abi.h" for folder in ROOT.glob(f"ops/*/{backend}")]
    headers += ROOT.glob(f"ops/runtime/{backend}_abi.h")
    text = "".join(path.read_text() for path in headers)
    names = re.findall(r"^PK_API [^(]*?(\w+)\(", text, re.M)
    # Only the CPU has backward passes.
    return {name for name in names if backend == "cpu" or "_backward" not in name}


def promised_libraries(backend: str) -> dict[str, set[str]]:
    """The name and the exports of each library in a wheel of this backend."""
    promised = {f"libprefillkit_{backend}.so": declared_symbols(backend)}
    if backend == "ascend":
        text = "".join(path.read_text() for path in ROOT.glob("ops/*/aclnn/aclnn_*.h"))
        promised[ACLNN_LIBRARY] = set(re.findall(r"\baclnnStatus\s+(aclnn\w+)\(", text))
    return promised


def libraries_of(wheel: Wheel) -> list[Library]:
    """Raises unless the wheel holds the promised libraries, and no other program."""
    promised = promised_libraries(wheel.variant.backend)
    with zipfile.ZipFile(wheel.path) as archive:
        files = ((path, archive.read(path)) for path in archive.namelist())
        native = {path: content for path, content in files if content.startswith(ELF_MAGIC)}
    if sorted(Path(path).name for path in native) != sorted(promised):
        expected = " and ".join(promised)
        raise ReleaseError(f"{wheel.path.name} holds {list(native)}, expected {expected} alone")
    libraries = []
    for path, content in native.items():
        name = Path(path).name
        try:
            libraries.append(Library(name, content, ELFFile(io.BytesIO(content)), promised[name]))
        except ELFError as error:
            raise ReleaseError(f"{name} in {wheel.path.name} is damaged: {error}") from error
    return libraries
