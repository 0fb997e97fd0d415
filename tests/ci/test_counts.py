"""The count gate passes, counts what it says, and fails on each kind of fault."""

import pytest
import torch

from tests.models.tiny import needs_deepseek

pytestmark = needs_deepseek


@pytest.fixture
def gate(capsys):
    from ci.gates.counts.__main__ import main

    return lambda *arguments: (main(arguments), capsys.readouterr().out)


def test_no_feature_is_worse_than_stock(gate):
    status, printed = gate()
    assert status == 0, printed


def test_what_is_counted():
    from ci.gates.counts.devices import NPU, imitating

    with imitating(NPU) as counter:
        x = torch.empty(1000, 100, device=torch.device(NPU.type, 0))
        assert not (x.is_meta or x.is_cpu or x.is_cuda)
        counts = counter.restart()
        for _ in range(3):
            (x.T + x[0, :, None]).neg_()
        assert (counts.launches, counts.syncs) == (6, 0)
        assert (counts.moved, counts.peak) == (3 * (4 * x.nbytes + 400), x.nbytes)
        numbers = torch.arange(5, device=x.device)
        assert int(numbers.max()) == 4 and numbers[numbers > 2].tolist() == [3, 4]
        torch.tensor([1.0], device=x.device)
        assert counts.syncs == 4
        with pytest.raises(RuntimeError, match="Atlas"):
            x.view(torch.float8_e4m3fn).float()


V4, QWEN = "prefillkit.models.deepseek_v4.", "prefillkit.models.qwen3_5."
#: What is replaced, by what, the row that shows it, and its message.
FAULTS = [
    (V4 + "selection._DEVICE_TILE_TOKENS", 2048, "v4/indexed attention/cuda", "target is 300"),
    (
        V4 + "selection.host_reads",
        lambda t: t.ndim == 3 and t.shape[2] == 2,
        "v4/indexed attention/npu",
        "syncs is 40",
    ),
    (V4 + "connections._suits", lambda *_: False, "v4/a token's*/cuda", "target is 400"),
    ("prefillkit.models.linear.packed.has_kernel", lambda *_: False, "v4/an FP4*/cuda", "moved is"),
    (
        "prefillkit.models.patching.call.host_reads",
        lambda _: True,
        "qwen3.5/decode/cuda",
        "syncs is",
    ),
    (
        "prefillkit.models.libraries.delta_rule_on",
        lambda _: None,
        "qwen3.5/training/cuda",
        "peak is",
    ),
    (QWEN + "norms.is_trained", lambda *_: False, "qwen3.5/training/cuda", "moved is"),
]


@pytest.mark.parametrize(("name", "value", "row", "message"), FAULTS)
def test_it_fails_on_a_planted_fault(name, value, row, message, gate, monkeypatch):
    monkeypatch.setattr(name, value)
    status, printed = gate("--only", row)
    assert status == 1 and message in printed, printed


def test_it_says_where_and_refuses_an_unknown_row(gate):
    status, printed = gate("--only", "v4/an FP4*/npu", "--where")
    assert status == 0 and "launches in prefillkit/ops/linear/reference.py" in printed
    assert gate("--only", "nothing")[0] == 2
