import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cpu-library", type=Path, help="test this CPU library, not the installed one"
    )
    parser.addoption("--cpu-isa", action="append", help="test only this instruction set level")
    parser.addoption("--model-amx", action="store_true", help="run the amx level on a model")
    parser.addoption("--relay", help="for tests/aarch64: the command that runs the Arm library")
    parser.addoption("--huge", action="store_true", help="also run tests that need 10 GiB")
    parser.addoption("--nightly", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("nightly") and not config.getoption("nightly"):
            item.add_marker(pytest.mark.skip(reason="too slow for every change; pass --nightly"))


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan(monkeypatch):
    """On the CPU. The accelerators' emulators do the same."""
    if cpu := sys.modules.get("prefillkit.ops.runtime.library.cpu"):
        from tests.poison import poisoning

        monkeypatch.setattr(cpu.CpuBackend, "launch", poisoning(cpu.CpuBackend.launch))


@pytest.fixture
def huge(request):
    if not request.config.getoption("huge"):
        pytest.skip("needs 10 GiB of memory; pass --huge")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if sys.version_info < (3, 11) and "No module named 'transformers'" in report.longreprtext:
        reason = "transformers 5.27 needs Python 3.11"
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, reason)
    return report
