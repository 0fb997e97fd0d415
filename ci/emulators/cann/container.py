"""A backend whose calls run in a container, on CANN's instruction simulator.

Only the wheel's libraries run there, under relay.py. torch stays outside: torch_npu would put
kernels of its own through the simulator.
"""

import ctypes
import mmap
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from prefillkit.ops.runtime.library.abi import Context, Status
from prefillkit.ops.runtime.library.backend import Backend

from ..cpu.relayed import Transfer
from .relay import TENSOR_BYTES, WORKSPACE_BYTES

CHIP = "Ascend910B2"
_HERE = Path(__file__).parent
_START_SECONDS, _CALL_SECONDS = 600, 1800


class SimulatedNpu(Backend):
    """Serves CPU tensors. The library cannot load here, so this holds none."""

    def __init__(self, wheel: Path, relay: Connection) -> None:
        self.path, self.name, self.calls, self._relay = wheel, "ascend", 0, relay
        self.abi_version, self._tensors, workspace, stream = relay.recv()
        self._context = Context(ctypes.sizeof(Context), workspace, WORKSPACE_BYTES, stream)

    def has(self, entry: str) -> bool:
        return not entry.endswith("_backward")

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        with mmap.mmap(-1, TENSOR_BYTES) as memory:
            transfer = Transfer(memory, self._tensors)
            place = transfer.send_arguments(args) - self._tensors
            try:
                self._relay.send((entry, memory[: transfer.end], place, bytes(self._context)))
                if not self._relay.poll(_CALL_SECONDS):
                    self._relay.close()
                    raise RuntimeError(f"the simulator gave no answer in {_CALL_SECONDS} s")
                status, message, memory[: transfer.end] = self._relay.recv()
            except (EOFError, OSError) as error:
                raise RuntimeError("the simulator has stopped") from error
            if status:
                raise (RuntimeError if status == Status.RUNTIME_ERROR else ValueError)(message)
            transfer.receive()
        self.calls += 1


def _accept(server: socket.socket, container: "subprocess.Popen[bytes]") -> Connection:
    server.settimeout(1)
    deadline = time.monotonic() + _START_SECONDS
    while container.poll() is None and time.monotonic() < deadline:
        with suppress(TimeoutError):
            return Connection(server.accept()[0].detach())
    raise ChildProcessError("the wheel did not load, or the simulator did not start; see above")


@contextmanager
def simulated_npu(wheel: Path, image: str) -> Iterator[SimulatedNpu]:
    name = f"prefillkit-simulator-{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        example = _HERE.parents[2] / "examples" / "aclnn.cpp"
        for path in (wheel, example, _HERE / "relay.py", _HERE / "simulate.sh"):
            shutil.copy(path, folder)
        server.bind(f"{folder}/socket")
        server.listen()
        options = ("--rm", f"--name={name}", "--network=none", f"--volume={folder}:/gate:ro")
        command = ["docker", "run", *options, "--", image, "bash", "/gate/simulate.sh", CHIP]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as container:
            try:
                with _accept(server, container) as relay:
                    yield SimulatedNpu(wheel, relay)
            finally:
                # msprof would go on to profile the run. Its exit status says nothing of the cases.
                subprocess.run(["docker", "rm", "--force", name], capture_output=True, check=False)
