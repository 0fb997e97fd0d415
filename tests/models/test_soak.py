"""A process that serves prompts of ever new shapes keeps its size, on each route of the matmuls."""

import ctypes
import gc
import os
import random
from pathlib import Path

import pytest
import torch

import prefillkit
from prefillkit.models.linear import dense
from tests.distributed.families import each_family, family
from tests.distributed.serving import tokens

#: The model's dtype, and whether oneDNN multiplies.
ROUTES = {
    "oneDNN": (torch.float32, True),
    "widened for oneDNN": (torch.bfloat16, True),
    "widened for torch": (torch.bfloat16, False),
}
each_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture
def dtype(route, monkeypatch):
    """Force the route, on any chip and for a small model."""
    dtype, prefers_onednn = ROUTES[route]
    if prefers_onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("torch lacks oneDNN")
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (dtype,))
    monkeypatch.setattr(dense, "_PREFERS_ONEDNN", prefers_onednn)
    monkeypatch.setattr(dense, "_MIN_ONEDNN_WEIGHTS", 0)
    # As at true widths. torch would give each small product to oneDNN, which keeps code for it.
    monkeypatch.setattr(dense, "_MIN_PRODUCTS", 0)
    monkeypatch.setattr(dense, "_MOST_ROWS", 32)
    # Elsewhere, torch's own 16-bit matmuls use oneDNN, whose caches are not ours to bound.
    if not prefers_onednn:
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    return dtype


def resident_mib():
    """Without what malloc merely keeps."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def growth_mib(run, warm_up, shapes):
    for shape in warm_up:
        run(tokens(*shape, vocabulary=90))
    before = resident_mib()
    for shape in shapes:
        run(tokens(*shape, vocabulary=90))
    return resident_mib() - before


def served(name, dtype):
    return torch.no_grad()(prefillkit.patch(family(name).build().to(dtype)))


@each_route
@each_family
def test_new_lengths_add_no_memory(name, dtype):
    # Other lengths for each dtype, or one case would fill the caches for the next.
    most = 128 if dtype == torch.float32 else 160
    warm_up = [(1, most), (2, most // 2), (1, most - 15)]
    shapes = [(1, most - fewer) for fewer in range(3, 15)] + [(2, most // 2 - 1)]
    assert growth_mib(served(name, dtype), warm_up, shapes) < 8


@each_route
@pytest.mark.nightly
@each_family
def test_a_long_run_of_ragged_batches(name, dtype):
    draw = random.Random(0).randint
    shapes = [(draw(1, 4), draw(1, 300)) for _ in range(700)]
    # The bounded caches fill in the first part.
    assert growth_mib(served(name, dtype), shapes[:300], shapes[300:]) < 32


@each_route
@pytest.mark.nightly
def test_a_long_run_of_training(dtype):
    model = prefillkit.patch(family("qwen").build().to(dtype)).requires_grad_()
    draw = random.Random(0).randint
    shapes = [(draw(1, 4), draw(2, 150)) for _ in range(400)]

    def step(ids):
        model(ids, labels=ids, use_cache=False).loss.backward()

    assert growth_mib(step, shapes[:200], shapes[200:]) < 32
