"""The private kernel behind the patched RMSNorms and MLP gates. Its accuracy cases are shared."""

import pytest
import torch

from prefillkit.ops.gated_norm import gated_norm, native
from prefillkit.ops.gated_norm.cases import Norm


def test_mismatched_tensors_are_refused():
    x, weight, gate = Norm((4, 8), torch.float32).draw()
    for wrong, message in (
        ((weight[:7], gate), "weight has size 7"),
        ((weight, gate[:3]), "gate has size 3"),
        ((weight, gate.half()), "one dtype"),
    ):
        with pytest.raises(ValueError, match=message):
            gated_norm(x, *wrong, 1e-6, 0.0)


def test_the_registration():
    torch.library.opcheck(native.gated_norm, (*Norm((2, 3, 8)).draw(), 1e-6, 1.0, False))
