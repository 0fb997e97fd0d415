import os
from functools import cache
from unittest import mock

import pytest

from _prefillkit_vllm import TESTED_RELEASE

# Before vLLM is imported: stay on this machine, and run engines in this process.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    # Or even an eager engine would compile its sampler.
    TORCH_COMPILE_DISABLE="1",
    # So that the tests run on Arm too. tests/test_vllm_entry.py covers the default.
    PREFILLKIT_VLLM="1",
)
os.environ.pop("VLLM_PLUGINS", None)


@pytest.fixture(scope="session", autouse=True)
def _trusted_release():
    """vLLM's kernels refuse most of these tiny models, so the start-up check would too."""
    with mock.patch("_prefillkit_vllm._release", return_value=TESTED_RELEASE):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.vllm.checkpoints import Checkpoint

    return cache(lambda name, **sizes: Checkpoint(name, tmp_path_factory.mktemp(name), **sizes))
