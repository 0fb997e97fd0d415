"""The CPU backend: its library, its instruction sets, and torch's thread pool."""

import ctypes
import threading
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch

from ... import runtime
from .abi import FLAGS_SINCE, Context
from .backend import Backend

#: Each thread keeps a workspace of this size. Beside the work of a call that needs more,
#: allocating takes no time.
_KEPT_BYTES = 2 << 20


@cache
def _torch_parallel_for() -> int | None:
    # This library is loaded already, so the kernels add no second thread pool.
    libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return ctypes.cast(libtorch.torch_parallel_for, ctypes.c_void_p).value


class CpuBackend(Backend):
    """The CPU kernels at level `isa`; None takes PREFILLKIT_CPU_ISA, or else the best one."""

    def __init__(self, isa: str | None = None, path: Path | None = None) -> None:
        super().__init__(path or Path(str(files(runtime) / "libprefillkit_cpu.so")))
        self.library.pk_cpu_isas.restype = ctypes.c_char_p
        self._isa = None if isa is None else isa.encode()
        # Another library may be built with a sanitizer, which needs workspaces of the exact size.
        self._kept = None if path else threading.local()

    def context(self, device: torch.device) -> Context:
        return Context(
            size=ctypes.sizeof(Context),
            parallel_for=_torch_parallel_for(),
            threads=torch.get_num_threads(),
            cpu_isa=self._isa,
            # The operators have checked them, once for all the layers of a step.
            trusts_indices=self.abi_version >= FLAGS_SINCE,
        )

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        if (kept := self._kept) is None:
            return super().run(entry, args, device)
        if not hasattr(kept, "context"):
            kept.workspace = torch.empty(_KEPT_BYTES, dtype=torch.uint8, device=device)
            kept.context = context = self.context(device)
            context.workspace, context.workspace_bytes = kept.workspace.data_ptr(), _KEPT_BYTES
        context = kept.context
        context.threads = threads = torch.get_num_threads()
        # A recording runs one struct again and again, with only its addresses changed.
        if getattr(args, "fits_at_threads", None) != threads:
            if self.workspace_bytes(entry, args, context) > context.workspace_bytes:
                return super().run(entry, args, device)
            args.fits_at_threads = threads
        return self.launch(entry, args, context)

    def isas(self, *, runnable: bool = True) -> list[str]:
        """The levels that this machine can run, or all in the library. The best comes first."""
        names: bytes = self.library.pk_cpu_isas(runnable)
        return names.decode().split()

    @property
    def isa(self) -> str:
        """The level that calls run at."""
        name = ctypes.c_char_p()
        context = self.context(torch.device("cpu"))
        self.check(self.library.pk_cpu_isa(ctypes.byref(context), ctypes.byref(name)))
        return (name.value or b"").decode()
