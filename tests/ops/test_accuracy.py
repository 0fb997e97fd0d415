"""The shared cases, on every instruction set level."""

import pytest
import torch

from ci.gates.accuracy import run_cases
from ci.gates.cases import all_cases
from prefillkit import ops


@pytest.mark.parametrize("case", [c for c in all_cases() if not c.large], ids=lambda c: c.name)
def test_case(case, targets):
    results = list(run_cases([case], targets))
    assert [r.status for r in results] == ["passed"] * len(targets), results


def test_the_cases_cover_the_contracts_matrix():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)
    assert sum(name.startswith("conv/matrix/") for name in names) >= 480
    assert sum(name.startswith("conv/large/") for name in names) >= 32
    assert "chunk/large/262145-tokens" in names


def test_quantisation_of_known_values(target):
    x = torch.zeros(128, 4, dtype=torch.bfloat16)
    x[:6, 0] = torch.tensor([448, -17, 19, 2**-9, 2**-10, 3 * 2**-10])
    x[0, 1], x[0, 2] = 3, 2**-130
    with target.running():
        (out,), (scales,) = ops.fused_transpose_split_quant(x, [128])
        _, (rounded,) = ops.fused_transpose_split_quant(x, [128], pow_2_scales=True)
    # Ties go to the even neighbour, among subnormals too.
    assert out[0, :6].float().tolist() == [448, -16, 20, 2**-9, 0, 2**-8]
    assert scales[0].tolist() == pytest.approx(
        [1, 3 / 448, 1 / float.fromhex("0x1.FEp127"), 1], 1e-6, 0
    )
    assert rounded[0].tolist() == [1, 2**-7, 2**-127, 1]


@pytest.mark.parametrize("offset", [0, 1, 16, 32])
def test_a_large_quantisation_into_any_address(target, offset):
    # Past 4 MiB the kernel streams its stores, which fault unless they are aligned.
    x = torch.randn(128, 40).bfloat16().repeat(1, 1000)
    out = torch.empty(x.numel() + offset, dtype=torch.float8_e4m3fn)[offset:].view(-1, 128)
    with target.running():
        ops.fused_transpose_split_quant(x, [128], out=([out], [torch.empty(1, 40000)]))
    (expected,), _ = ops.reference.fused_transpose_split_quant(x[:, :40], [128])
    assert torch.equal(out.view(torch.uint8), expected.view(torch.uint8).repeat(1000, 1))


def test_convolution_output_past_2_31_elements(huge, target):
    rows = 2**31 // 1024 + 40
    x, weight = torch.randn(1, 1024).bfloat16().expand(rows, -1), torch.randn(1024, 4)
    sizes = {"q_dim": 256, "k_dim": 256, "v_dim": 512}
    with target.running():
        results = ops.causal_conv1d_qkv(x, weight, **sizes)
        short = ops.causal_conv1d_qkv(x[:8], weight, **sizes)
    for result, expected in zip(results, short, strict=True):
        assert torch.equal(result[-4:], expected[-4:])


def test_quantisation_output_past_2_31_elements(huge, target):
    columns = 65535 * 128
    x = torch.randn(1, columns).bfloat16().expand(384, -1)
    with target.running():
        (out,), (scales,) = ops.fused_transpose_split_quant(x, [384])
    (tail,), (tail_scales,) = ops.reference.fused_transpose_split_quant(x[:, -99:], [384])
    assert torch.equal(out[-99:].float(), tail.float())
    assert torch.equal(scales[:, -99:], tail_scales)
