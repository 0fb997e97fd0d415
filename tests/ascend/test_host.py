"""The host side: the chip, the workspace, and a fake of torch_npu."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from ci.emulators.ascend import EmulatedNpu
from prefillkit import ops
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.runtime.library import ascend, plugins, selection
from prefillkit.ops.runtime.library.selection import route_cpu_tensors


def call_on(backend, length=5):
    with route_cpu_tensors(backend):
        return ops.chunk_gated_delta_rule(*Delta((length,)).draw_tokens())


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9391"])
def test_a2_and_a3_are_served(chip):
    npu = EmulatedNpu("simulator")
    npu.chip = chip
    assert call_on(npu)[0].isfinite().all()


@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend910A", "Ascend310P3", "Ascend950PR_9599"])
def test_other_chips_are_refused(chip):
    npu = EmulatedNpu("simulator")
    npu.chip = chip
    with pytest.raises(ValueError, match=f"this chip is {chip}, expected Atlas A2"):
        call_on(npu)


def test_the_workspace_follows_the_cores_and_not_the_tokens():
    class Recording(EmulatedNpu):
        def workspace_bytes(self, *arguments):
            sizes.append(super().workspace_bytes(*arguments))
            return sizes[-1]

    sizes = []
    for blocks, length in ((1, 5), (1, 200), (3, 5)):
        call_on(Recording("model", blocks), length)
    assert sizes == [678 * 1024, 678 * 1024, 3 * 678 * 1024]


def test_a_short_workspace_is_refused():
    class Stingy(EmulatedNpu):
        def workspace_bytes(self, *arguments):
            return super().workspace_bytes(*arguments) - 1

    with pytest.raises(ValueError, match="workspace is missing, too small"):
        call_on(Stingy("model"))


class FakeNpu:
    """What the backend uses of `torch_npu.npu`."""

    def __init__(self):
        self.events, self.handle, self.device_index, self.cann = [], 0x51, 0, "9.1.0"
        self.utils = SimpleNamespace(get_cann_version=lambda module: self.cann)

    @contextmanager
    def device(self, device):
        self.events.append("enter")
        yield
        self.events.append("leave")

    def current_stream(self, device):
        return self

    @property
    def npu_stream(self):
        self.events.append("drain")
        return self.handle


@pytest.fixture
def torch_npu(monkeypatch):
    npu = FakeNpu()
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    return npu


@pytest.fixture
def backend():
    emulated = EmulatedNpu("simulator")
    emulated.context(torch.device("cpu"))
    return ascend.AscendBackend(emulated.path)


def test_every_call_drains_the_queue_on_its_device_after_allocating(
    torch_npu, backend, monkeypatch
):
    def allocate(*arguments, **options):
        torch_npu.events.append("allocate")
        return torch.empty(*arguments, **options)

    fake = SimpleNamespace(empty=allocate, uint8=torch.uint8)
    monkeypatch.setattr("prefillkit.ops.runtime.library.backend.torch", fake)
    call_on(backend)
    call_on(backend)
    assert torch_npu.events == ["enter", "drain", "allocate", "drain", "leave"] * 2
    assert backend.library.pk_emulator_last_stream() == torch_npu.handle


def test_a_failed_queue_stops_the_call(torch_npu, backend):
    torch_npu.handle = 0
    with pytest.raises(RuntimeError, match="operators that it had queued"):
        call_on(backend)


def test_another_device_than_the_current_one_is_refused(torch_npu, backend):
    torch_npu.device_index = 3
    with pytest.raises(ValueError, match="names device 3, expected this thread's current device"):
        call_on(backend)


@pytest.mark.parametrize(
    ("cann", "installed", "outcome"),
    [
        ("9.1.0", ["cann90", "cann91"], "loaded cann91"),
        ("9.0.0-beta.2", ["cann90", "cann91"], "loaded cann90"),
        ("9.1.0", ["cann90"], r'CANN 9.1.0. Run: pip install "prefillkit\[cann91\]"'),
        ("9.0.1", ["cu13"], r'pip install "prefillkit\[cann90\]"'),
        ("8.3.RC1", ["cann90"], "CANN 8.3.RC1, expected 9.0 or later"),
        ("", ["cann90"], "CANN of an unknown version"),
    ],
)
def test_the_plugin_follows_cann(torch_npu, monkeypatch, cann, installed, outcome):
    def load(plugin, _):
        raise RuntimeError(f"loaded {plugin.variant}")

    torch_npu.cann = cann
    found = [plugins.Plugin(variant, f"prefillkit_{variant}", "1") for variant in installed]
    monkeypatch.setattr(plugins, "installed_plugins", lambda: found)
    monkeypatch.setattr(plugins.Plugin, "load", load)
    with pytest.raises(RuntimeError, match=outcome):
        selection.load_backend("npu")


def test_importing_prefillkit_leaves_torch_npu_alone(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise SystemExit('torch_npu was imported')")
    program = "import prefillkit.ops, prefillkit.ops.runtime.library.ascend"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
