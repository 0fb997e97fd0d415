"""One loaded kernel library, and how to call it."""

import ctypes
from ctypes import byref
from pathlib import Path

import torch

from .abi import Context, Status

_ERRORS: dict[int, type[Exception]] = {
    Status.INVALID_ARGUMENT: ValueError,
    Status.UNSUPPORTED: ValueError,
    Status.RUNTIME_ERROR: RuntimeError,
}


class Backend:
    """A library that exports the C ABI. Subclasses say how a device's calls are placed."""

    #: Rows of activations that do not start on a multiple of this many bytes are copied.
    row_alignment = 1
    #: What runs the Triton kernels while CPU tensors are routed to this backend, if anything.
    triton: "Backend | None" = None
    #: Whether each kernel is compared with the reference before it is first used on a device.
    checks_first_use = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.library = ctypes.CDLL(str(path))
        self.library.pk_abi_version.restype = ctypes.c_int64
        self.library.pk_backend_name.restype = ctypes.c_char_p
        self.library.pk_last_error.restype = ctypes.c_char_p
        self.abi_version: int = self.library.pk_abi_version()
        self.name: str = self.library.pk_backend_name().decode()
        #: Completed calls, by which tests and gates assert that this library is the one that ran.
        self.calls = 0
        #: The plugin's project, such as "prefillkit-cu13", if the library came from one.
        self.project: str | None = None
        #: What those comparisons found wrong, or None, by entry point, device and dtype.
        self.verdicts: dict[tuple[str, torch.device, object], str | None] = {}

    def has(self, entry: str) -> bool:
        return getattr(self.library, entry + "_workspace", None) is not None

    def unfit(self, device: torch.device) -> str | None:
        """Why the library refuses every call on this device, if it does."""
        return None

    def context(self, device: torch.device) -> Context:
        """The context of a call on `device`, without a workspace."""
        return Context(ctypes.sizeof(Context))

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` itself if the kernels can read its rows in place, or else a copy."""
        in_place = tensor.stride(-1) == 1
        if in_place and self.row_alignment > 1:
            steps = (stride * tensor.element_size() for stride in tensor.stride()[:-1])
            in_place = not any(n % self.row_alignment for n in (tensor.data_ptr(), *steps))
        return tensor if in_place else tensor.clone(memory_format=torch.contiguous_format)

    def workspace_bytes(self, entry: str, args: ctypes.Structure, context: Context) -> int:
        size = ctypes.c_int64()
        query = getattr(self.library, entry + "_workspace")
        if status := query(byref(args), byref(context), byref(size)):
            self.check(status)
        return size.value

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        """Call an entry point, with a workspace from torch's allocator."""
        context = self.context(device)
        if size := self.workspace_bytes(entry, args, context):
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
            # Allocating can queue work, which on Ascend only taking the stream waits for.
            context = self.context(device)
            context.workspace, context.workspace_bytes = workspace.data_ptr(), size
        self.launch(entry, args, context)

    def launch(self, entry: str, args: ctypes.Structure, context: Context) -> None:
        if status := getattr(self.library, entry)(byref(args), byref(context)):
            self.check(status)
        self.calls += 1

    def check(self, status: int) -> None:
        if status:
            message = self.library.pk_last_error().decode(errors="replace")
            raise _ERRORS.get(status, RuntimeError)(f"{self.name} backend: {message}")
