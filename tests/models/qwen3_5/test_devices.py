"""A patched model on a backend that refuses some calls, or lacks some operators."""

import warnings

import pytest
import torch
import transformers

from prefillkit import FallbackWarning
from prefillkit.ops.gated_delta.native import CHUNK
from prefillkit.ops.runtime.library import selection
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.limits import HALVES, Takes
from tests.models.qwen3_5.tiny import CLOSE, assert_same_gradients, gradients, ids, logits, pair
from tests.ops.unmet import Unmet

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
    reasons = [str(each.message) for each in seen if each.category is FallbackWarning]
    assert ["lacks the operator" in reason for reason in reasons] == [True] * bool(refused)


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
def test_the_dtype_that_counts_is_autocasts(refuses_fp32):
    stock, patched = pair()
    with routed() as backend:
        assert_same_gradients(gradients(patched), gradients(stock))
        assert not backend.ran & MIXER
        with torch.autocast("cpu", torch.bfloat16):
            session(patched)
    assert backend.ran >= MIXER


@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
def test_packed_sequences_never_run_together_on_the_stock_layer(refuses_fp32):
    stock, patched = pair()
    with routed():
        actual = logits(patched, ids(1, 9), cu_seq_lens_q=torch.tensor([0, 4, 9]))
        with pytest.raises(ValueError, match="here it cannot keep"):
            patched.model.layers[0].linear_attn(torch.ones(1, 9, 64), seq_idx=ids(1, 9))
    expected = torch.cat([logits(stock, x) for x in ids(1, 9).split([4, 5], 1)], 1)
    torch.testing.assert_close(actual, expected, **CLOSE)


def test_a_missing_plugin_is_named(monkeypatch):
    def missing(_):
        raise RuntimeError("pip install the plugin")

    (stock, patched), backend = pair(), Limited(())
    monkeypatch.setattr(backend, "has", missing)
    with selection.route_cpu_tensors(backend), pytest.warns(UserWarning, match="pip install"):
        torch.testing.assert_close(gradients(patched), gradients(stock), rtol=0, atol=0)


@pytest.mark.nightly
@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
@pytest.mark.parametrize("refuses", [False, True])
def test_the_compiler_gets_the_backends_answer(refuses):
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden = torch.randn(1, 5, 64)
    torch.compiler.reset()
    with routed(*MIXER if refuses else ()) as backend, torch.no_grad():
        output = torch.compile(patched, fullgraph=True, backend="eager")(hidden)
    torch.testing.assert_close(output, stock(hidden), **CLOSE)
    assert bool(backend.ran) != refuses


@pytest.mark.parametrize("wrong", ["pk_gated_delta_update", NORM])
def test_a_kernel_that_is_wrong_on_the_device_gives_way_to_the_stock_code(wrong):
    stock, patched = pair()
    with (
        selection.route_cpu_tensors(Unmet(wrong), as_device=True),
        pytest.warns(FallbackWarning, match="does not match the reference.*Please report"),
    ):
        torch.testing.assert_close(session(patched), session(stock), **CLOSE)


@pytest.mark.nightly
@pytest.mark.parametrize("wrong", [None, "pk_gated_delta_chunk"])
@pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
@torch.no_grad()
def test_the_compiler_may_be_the_first_to_ask_about_a_kernel(wrong):
    (stock, patched), tokens = pair(), ids(1, 9)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager")
    with selection.route_cpu_tensors(Unmet(wrong), as_device=True) as backend:
        torch.testing.assert_close(logits(compiled, tokens), logits(stock, tokens), **CLOSE)
    assert {key[0] for key, fault in backend.verdicts.items() if fault} == {wrong} - {None}
    assert backend.verdicts
