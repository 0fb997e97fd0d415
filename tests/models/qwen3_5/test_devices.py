"""A patched model on a backend that refuses some calls, or lacks some operators."""

import warnings

import pytest
import torch
import transformers

from prefillkit.models.qwen3_5 import linear_attention
from prefillkit.ops.gated_delta.native import CHUNK
from prefillkit.ops.runtime.library import selection
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.limits import HALVES, Takes
from tests.models.qwen3_5.tiny import CLOSE, assert_same_gradients, gradients, ids, logits, pair

MIXER = {"pk_conv1d_qkv", "pk_gated_delta_chunk", "pk_gated_delta_update"}
NORM = "pk_private_gated_norm"


class Limited(CpuBackend):
    """The CPU's kernels with an accelerator's limits. tests/cuda has the real ones."""

    def __init__(self, lacks):
        super().__init__()
        self.lacks, self.ran = lacks, set()

    def has(self, entry):
        return entry not in self.lacks

    def run(self, entry, args, device):
        self.ran.add(entry)
        super().run(entry, args, device)


def session(model):
    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        return [logits(model, x, cache) for x in ids(2, 9).split([5, 3, 1], 1)]


def routed(*lacks):
    return selection.route_cpu_tensors(Limited(lacks), as_device=True)


@pytest.fixture
def refuses_fp32(monkeypatch):
    monkeypatch.setitem(CHUNK.takes, "cpu", Takes(HALVES))


@pytest.mark.parametrize("refused", [*sorted(MIXER), NORM, None])
def test_only_what_the_backend_refuses_runs_the_stock_code(refused):
    stock, patched = pair()
    with routed(refused) as backend, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.testing.assert_close(session(patched), session(stock), **CLOSE)
    assert backend.ran == {*MIXER, NORM} - (MIXER if refused in MIXER else {refused})
    reasons = [str(each.message) for each in seen if "transformers' code" in str(each.message)]
    assert ["lacks the operator" in reason for reason in reasons] == [True] * (refused in MIXER)


@pytest.mark.filterwarnings("ignore:the gated delta layers")
def test_the_dtype_that_counts_is_autocasts(refuses_fp32):
    stock, patched = pair()
    with routed() as backend:
        assert_same_gradients(gradients(patched), gradients(stock))
        assert not backend.ran & MIXER
        with torch.autocast("cpu", torch.bfloat16):
            session(patched)
    assert backend.ran >= MIXER


@pytest.mark.filterwarnings("ignore:the gated delta layers")
def test_packed_sequences_are_refused_and_never_run_together(refuses_fp32):
    with routed(), pytest.raises(ValueError, match="limits of this device's kernels"):
        pair()[1](ids(1, 9), cu_seq_lens_q=torch.tensor([0, 4, 9]))


def test_they_are_refused_on_a_device_where_the_stock_layer_would_ignore_them(monkeypatch):
    monkeypatch.setattr(linear_attention, "_STOCK_CHECKS_PACKING", False)
    layer = pair()[1].model.layers[0].linear_attn.to("meta")
    with pytest.raises(ValueError, match="because of novel, and here it cannot keep"):
        layer(torch.empty(1, 9, 64, device="meta"), cu_seq_lens_q=torch.tensor([0, 4, 9]), novel=1)


def test_a_missing_plugin_is_named(monkeypatch):
    def missing(_):
        raise RuntimeError("pip install the plugin")

    (stock, patched), backend = pair(), Limited(())
    monkeypatch.setattr(backend, "has", missing)
    with selection.route_cpu_tensors(backend), pytest.warns(UserWarning, match="pip install"):
        torch.testing.assert_close(gradients(patched), gradients(stock), rtol=0, atol=0)


@pytest.mark.nightly
@pytest.mark.filterwarnings("ignore:the gated delta layers")
@pytest.mark.parametrize("refuses", [False, True])
def test_the_compiler_gets_the_backends_answer(refuses):
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden = torch.randn(1, 5, 64)
    torch.compiler.reset()
    with routed(*MIXER if refuses else ()) as backend, torch.no_grad():
        output = torch.compile(patched, fullgraph=True, backend="eager")(hidden)
    torch.testing.assert_close(output, stock(hidden), **CLOSE)
    assert bool(backend.ran) != refuses
