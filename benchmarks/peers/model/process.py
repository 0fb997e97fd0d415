"""An engine in a process of its own, which may be another environment's Python."""

import os
import subprocess
import sys
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from prefillkit.bench.timing import warm_heap

from .engines import ENGINES, Setting

#: Otherwise vLLM contacts outside hosts, and starts processes of its own.
_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "PREFILLKIT_CPU_ISA": "avx2",
}


class Failed(Exception):
    pass


class Remote:
    """It starts at once, and the first call waits until it is ready."""

    def __init__(self, name: str, setting: Setting, python: str) -> None:
        self._log = setting.folder.with_name(f"{name}.log")
        env = os.environ | _ENVIRONMENT | (_AVX2 if setting.avx2 else {})
        env["OMP_NUM_THREADS"] = str(setting.threads)
        self._pipe, theirs = Pipe()
        command = [python, "-m", __name__, str(theirs.fileno())]
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
            )
        self._pipe.send((name, setting))

    def call(self, method: str, *arguments: object) -> tuple[float, Any]:
        """The seconds that the engine's method took, and its result."""
        try:
            self._pipe.send((method, arguments))
            seconds, result = self._pipe.recv()
        except (EOFError, OSError):
            raise Failed(f"its process ended; see {self._log}") from None
        return seconds, result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _serve(pipe: Connection) -> None:
    warm_heap()
    name, setting = pipe.recv()
    engine = ENGINES[name](setting)
    while True:
        method, arguments = pipe.recv()
        begun = time.perf_counter()
        result = getattr(engine, method)(*arguments)
        pipe.send((time.perf_counter() - begun, result))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
