"""The packed formats by their definitions, and bad input. The accuracy cases do the rest."""

import pytest
import torch

from prefillkit.ops.packed_linear import packed_linear, reference


@pytest.mark.parametrize("linear", [packed_linear, reference.packed_linear])
def test_fp4_has_the_low_nibble_first_and_a_scale_for_each_32(linear):
    weight = torch.zeros(1, 17, dtype=torch.uint8)
    weight[0, [0, 1, 16]] = torch.tensor([0x71, 0x3D, 0xA5], dtype=torch.uint8)
    values = linear(torch.eye(34), weight.view(torch.int8), torch.tensor([[127, 125]]).byte())
    assert values[:, 0].tolist() == [0.5, 6, -3, 1.5, *[0] * 28, 3 / 4, -1 / 4]


@pytest.mark.parametrize("linear", [packed_linear, reference.packed_linear])
def test_fp8_has_a_scale_for_each_block(linear):
    weight, scale = torch.ones(129, 130).to(torch.float8_e4m3fn), torch.tensor([[1.0, 3], [5, 7]])
    assert linear(torch.ones(1, 130), weight, scale)[0].tolist() == [134] * 128 + [654]


_WEIGHT, _SCALE = torch.zeros(3, 32, dtype=torch.int8), torch.ones(3, 2)


@pytest.mark.parametrize(
    ("x", "weight", "scale", "message"),
    [
        (torch.ones(1, 64), _WEIGHT.float(), _SCALE, "weight is torch.float32"),
        (torch.ones(1, 64), _WEIGHT, _SCALE.half(), "scale is torch.float16"),
        (torch.ones(1, 64), _WEIGHT, _SCALE.T, r"scale has shape \(2, 3\), expected \(3, 2\)"),
        (torch.ones(1, 32), _WEIGHT, _SCALE, "weight has size 32 on axis 1, expected 16"),
        (torch.ones(64), _WEIGHT, _SCALE, r"x has shape \(64,\)"),
    ],
)
def test_bad_input(x, weight, scale, message):
    with pytest.raises((TypeError, ValueError), match=message):
        packed_linear(x, weight, scale)
