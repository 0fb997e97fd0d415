"""Linear layers whose weights stay in FP8 or FP4, with a scale for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...ops.linear import linear, reference
from ...ops.runtime.torch_private import hooks
from ..patching.derivatives import needs_gradients

FP8, FP4 = torch.float8_e4m3fn, torch.int8
BLOCKS = reference.BLOCKS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Format:
    codes: torch.dtype  # FP8, or FP4 with two values a byte
    scales: torch.dtype  # float32, or uint8 for E8M0
    block: tuple[int, int]

    @property
    def values_a_byte(self) -> int:
        return 2 if self.codes == FP4 else 1

    def codes_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], -(-shape[-1] // self.values_a_byte))

    def scales_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], -(-shape[-2] // self.block[0]), -(-shape[-1] // self.block[1]))

    def has_kernel(self) -> bool:
        return self.block == BLOCKS[self.codes]


class PackedLinear(nn.Module):
    """Like an `nn.Linear` with `n_groups` diagonal blocks, for inference. It is made on meta.

    Codes and scales are held as bytes, which `to(dtype)` leaves alone. Nothing is called `weight`,
    so no other library can take them for one.
    """

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None

    def __init__(self, shape: Shape, format: Format, n_groups: int | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.format, self.n_groups = format, n_groups
        codes = torch.empty(format.codes_shape(shape), dtype=torch.uint8, device="meta")
        rows, columns = format.scales_shape(shape)
        scales = codes.new_empty(rows, columns * format.scales.itemsize)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_parameter("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        codes, scales, bias = self.operands()
        if needs_gradients(*([x] if bias is None else [x, bias])):
            raise RuntimeError("packed weights have no backward pass: run under torch.no_grad()")
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        multiply = linear if x.is_cpu else reference.linear
        if self.n_groups is None:
            return multiply(x, codes, scales, bias)
        groups = x.unbind(-2), codes.chunk(self.n_groups), scales.chunk(self.n_groups)
        output = torch.stack([multiply(*group) for group in zip(*groups, strict=True)], dim=-2)
        return output if bias is None else output + bias

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.codes.dtype != torch.uint8:
            raise RuntimeError(f"packed weights were cast to {self.codes.dtype}: load them again")
        return self.codes.view(self.format.codes), self.scales.view(self.format.scales), self.bias

    def extra_repr(self) -> str:
        kind = "FP4" if self.format.codes == FP4 else "FP8"
        return f"in_features={self.in_features}, out_features={self.out_features}, {kind}"


def pack_linear(model: nn.Module, name: str, format: Format, splits: tuple[bool, bool]) -> bool:
    """Put an empty PackedLinear in a meta Linear's place, unless a block would be cut.

    Args:
        splits: whether the Linear holds only a share of the rows, and of the columns.
    """
    linear = model.get_submodule(name)
    assert isinstance(linear, nn.Linear)
    groups = getattr(linear, "n_groups", None)
    rows, columns = linear.weight.shape
    if (groups or 1) > 1:
        rows, splits = rows // (groups or 1), (True, splits[1])
    sides = zip((rows, columns), format.block, splits, strict=True)
    if not format.has_kernel() or any(is_split and size % block for size, block, is_split in sides):
        return False
    packed = PackedLinear(linear.weight.shape, format, groups).train(linear.training)
    packed.register_parameter("bias", linear.bias)
    for hook in hooks(linear, "forward").values():
        packed.register_forward_hook(hook)
    model.set_submodule(name, packed)
    return True
