"""The Ascend backend, for torch_npu's tensors."""

import ctypes
import importlib
import re
from typing import Any

import torch

from .abi import Context
from .backend import Backend
from .plugins import find_plugin

_OLDEST_CANN_MAJOR = 9


def _npu() -> Any:
    # Whoever made an NPU tensor has imported torch_npu already.
    return importlib.import_module("torch_npu").npu


class AscendBackend(Backend):
    """Launches on torch_npu's current stream."""

    def unfit(self, device: torch.device) -> str | None:
        chip = _npu().get_device_name(device.index)
        return None if re.match(r"Ascend910(B\d|_93)", chip) else f"{chip} is not Atlas A2 or A3"

    def context(self, device: torch.device) -> Context:
        # torch_npu launches its own operators from a queue, on another thread. Reading
        # `npu_stream` waits until that queue is empty, though not for the device, so our launch
        # lands behind them. The handle must therefore never be cached.
        stream = _npu().current_stream(device)
        handle = stream.npu_stream
        if not handle:
            raise RuntimeError("torch_npu could not launch the operators that it had queued")
        return Context(size=ctypes.sizeof(Context), stream=handle, device=stream.device_index)

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        with _npu().device(device):
            super().run(entry, args, device)


def load_ascend() -> AscendBackend:
    """The plugin for the installed CANN. Kernels built for another release are refused."""
    version = _npu().utils.get_cann_version("CANN")
    release = re.match(r"(\d+)\.(\d+)", version)
    if not release or int(release[1]) < _OLDEST_CANN_MAJOR:
        raise RuntimeError(
            f"torch_npu runs on CANN {version or 'of an unknown version'}, "
            f"expected {_OLDEST_CANN_MAJOR}.0 or later"
        )
    variant = f"cann{release[1]}{release[2]}"
    plugin = find_plugin(variant)
    if plugin.variant != variant:
        raise RuntimeError(
            f"prefillkit-{plugin.variant} is installed, but torch_npu runs on CANN {version}. "
            f'Run: pip install "prefillkit[{variant}]"'
        )
    return plugin.load(AscendBackend)
