import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch

from ci.emulators.cpu.amx import AmxMachine
from ci.gates.targets import Target
from prefillkit.ops.runtime.library.cpu import CpuBackend


@cache
def modelled_amx(config):
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    return AmxMachine(CpuBackend(path=config.getoption("cpu_library")).path, Path(folder.name))


@pytest.fixture(scope="session")
def amx_machine(pytestconfig):
    backend = CpuBackend(path=pytestconfig.getoption("cpu_library"))
    if "avx512bf16" not in backend.isas() or "amx" not in backend.isas(runnable=False):
        pytest.skip("needs the amx level and AVX512_BF16; the avx512 session models that too")
    if not (machine := modelled_amx(pytestconfig)).model.amx_model_applies():
        pytest.skip("this chip has AMX, so its instructions never reach the model")
    return machine


def cpu_targets(config):
    library = config.getoption("cpu_library")
    if (
        config.getoption("model_amx")
        and (machine := modelled_amx(config)).model.amx_model_applies()
    ):
        library = machine.library
    levels = config.getoption("cpu_isa") or CpuBackend(path=library).isas()
    return [Target(f"cpu:{isa}", CpuBackend(isa, library), torch.device("cpu")) for isa in levels]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        levels = cpu_targets(metafunc.config)
        metafunc.parametrize("target", levels, ids=lambda target: target.name, scope="session")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def targets(pytestconfig):
    return cpu_targets(pytestconfig)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
