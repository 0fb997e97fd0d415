import pytest
import torch

from ci.gates.targets import Target
from prefillkit.ops.runtime.library.cpu import CpuBackend


def cpu_targets(config):
    library = config.getoption("cpu_library")
    levels = config.getoption("cpu_isa") or CpuBackend(path=library).isas()
    return [Target(f"cpu:{isa}", CpuBackend(isa, library), torch.device("cpu")) for isa in levels]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        levels = cpu_targets(metafunc.config)
        metafunc.parametrize("target", levels, ids=lambda target: target.name, scope="session")


@pytest.fixture(scope="session")
def targets(pytestconfig):
    return cpu_targets(pytestconfig)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
