"""The int8 format in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 64


def rotate(x: Tensor) -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=x.device)
    matrix = pair
    while len(matrix) < BLOCK:
        matrix = torch.kron(pair, matrix)
    x = pad(x.float(), (0, -x.shape[-1] % BLOCK))
    with torch.autocast("cpu", enabled=False):
        return (x.unflatten(-1, (-1, BLOCK)) @ (matrix / 8)).flatten(-2)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    x = rotate(x)
    scales = x.abs().amax(-1) / 127
    return (x / scales[..., None]).nan_to_num(0).round().to(torch.int8), scales


def int8_linear(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, row_scales = round_rows(x)
    y = (rows.double() @ codes.double().T).float() * row_scales[..., None] * scales
    return (y if bias is None else y + bias).to(x.dtype)
