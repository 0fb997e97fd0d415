"""Packed Linears and whole experts, apart from any checkpoint."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from prefillkit.models.linear.experts import WholeExperts
from prefillkit.models.linear.packed import FP4, FP8, Format, PackedLinear, pack_linear

BLOCKED, BY_ROW = Format(FP8, torch.float32, (128, 128)), Format(FP4, torch.uint8, (1, 32))


@pytest.mark.parametrize(
    ("gate", "up", "expected"), [(1, -9, -2), (1, 9, 2), (9, 1, 2), (-9, 1, -9), (1, -1, -1)]
)
def test_swiglu_clamps_up_on_both_sides_and_the_gate_from_above(gate, up, expected):
    stacked = SimpleNamespace(
        num_experts=1, act_fn=nn.Identity(), limit=2.0, down_proj=torch.empty(1, 1, 1)
    )
    experts = WholeExperts(stacked, [0], lambda _: None)
    weights = {"0.w1.weight": gate, "0.w3.weight": up, "0.w2.weight": 1}
    experts.load_state_dict(
        {n: torch.tensor([[float(w)]]) for n, w in weights.items()}, assign=True
    )
    one = torch.ones(1, 1)
    assert experts(one, torch.zeros(1, 1).long(), one).item() == expected


@pytest.mark.parametrize(
    ("format", "shape", "splits", "groups", "is_packed"),
    [
        (BLOCKED, (192, 160), (False, False), None, True),
        (BLOCKED, (256, 160), (True, False), None, True),
        (BLOCKED, (192, 128), (True, False), None, False),
        (BLOCKED, (192, 256), (False, True), None, True),
        (BLOCKED, (128, 192), (False, True), None, False),
        (BLOCKED, (256, 160), (False, False), 2, True),
        (BLOCKED, (256, 128), (False, False), 4, False),
        (BY_ROW, (3, 64), (True, True), None, True),
        (BY_ROW, (4, 48), (False, True), None, False),
        (Format(FP8, torch.float32, (64, 64)), (128, 128), (False, False), None, False),
    ],
)
def test_a_linear_is_packed_only_if_no_block_is_cut(format, shape, splits, groups, is_packed):
    model = nn.Sequential(nn.Linear(*reversed(shape), device="meta"))
    model[0].n_groups = groups
    assert pack_linear(model, "0", format, splits) == is_packed
    assert isinstance(model[0], PackedLinear) == is_packed
