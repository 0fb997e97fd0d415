"""The CUDA backend: finding its plugin, and placing calls on torch's current stream."""

import ctypes

import torch

from .. import torch_private
from .abi import Context
from .backend import Backend
from .plugins import find_plugin


class CudaBackend(Backend):
    row_alignment = 16

    def architecture(self, device: torch.device) -> int:
        major, minor = torch.cuda.get_device_capability(device)
        return 10 * major + minor

    def unfit(self, device: torch.device) -> str | None:
        found = self.architecture(device)
        return f"it is sm_{found}, and the plugin needs sm_80 or later" if found < 80 else None

    def context(self, device: torch.device) -> Context:
        stream = torch_private.cuda_stream(device)
        return Context(size=ctypes.sizeof(Context), stream=stream, device=device.index)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        # A copy would not align rows of this length. The kernels that take them read any address.
        if tensor.stride(-1) == 1 and tensor.shape[-1] * tensor.element_size() % self.row_alignment:
            return tensor
        return super().readable(tensor)

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        # The library would switch devices by itself. But switching back makes a context on a device
        # that this process may never have used, and torch knows how to avoid that.
        with torch.accelerator.device_index(device.index):
            super().run(entry, args, device)


def load_cuda() -> CudaBackend:
    if torch.version.cuda is None:
        raise RuntimeError(
            f"torch {torch.__version__} is not a CUDA build, and prefillkit's GPU kernels need one"
        )
    return find_plugin(f"cu{torch.version.cuda.partition('.')[0]}").load(CudaBackend)
