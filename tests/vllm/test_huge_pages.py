from pathlib import Path

import pytest
import torch

from prefillkit._vllm import huge_pages


def flags_at(address):
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    for line in lines:
        start, is_range, end = line.split()[0].partition("-")
        if is_range and int(start, 16) <= address < int(end, 16):
            return next(each for each in lines if each.startswith("VmFlags")).split()
    return []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(0, 3), (5, 3), (3, 1001, 1001)])
def test_it_is_torchs_zeros_like(shape, dtype):
    ours = huge_pages.zeros_like(torch.ones(shape, dtype=dtype))
    torch.testing.assert_close(ours, torch.zeros(shape, dtype=dtype), check_stride=True)
    assert huge_pages.zeros_like(ours.to("meta")).is_meta


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="this Linux has no huge pages"
)
def test_whole_pages_are_asked_for_and_given_back():
    ours = huge_pages.zeros_like(torch.empty(5 << 20, dtype=torch.int8))
    start = ours.data_ptr()
    assert ["hg" in flags_at(start + (mib << 20)) for mib in (0, 3, 4)] == [True, True, False]
    del ours
    assert "hg" not in flags_at(start)
