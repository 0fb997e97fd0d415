"""Linear layers whose weights stay in FP8 or FP4, with a scale for each block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...ops.linear import linear, reference
from ...ops.linear.native import LINEAR
from ...ops.runtime.pytorch.entry_point import EntryPoint, entry_points
from ...ops.runtime.torch_private import hooks, own_buffers
from ..backends import refusal, runs_cpu_kernels
from ..patching.derivatives import needs_gradients
from ..patching.fallbacks import tell_now

FP8, FP4 = torch.float8_e4m3fn, torch.int8
BLOCKS = reference.BLOCKS

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Format:
    codes: torch.dtype  # FP8, or FP4 with two values a byte
    scales: torch.dtype  # float32, or uint8 for E8M0
    block: tuple[int, int]

    @property
    def name(self) -> str:
        return "fp4" if self.codes == FP4 else "fp8"

    @property
    def values_a_byte(self) -> int:
        return 2 if self.codes == FP4 else 1

    def codes_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], -(-shape[-1] // self.values_a_byte))

    def scales_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], -(-shape[-2] // self.block[0]), -(-shape[-1] // self.block[1]))

    def has_kernel(self) -> bool:
        return self.block == BLOCKS[self.codes]


def has_kernel(entry: EntryPoint, x: Tensor, format: Format) -> bool:
    """A GPU's refusal is told, since it costs tens of times the memory traffic."""
    if runs_cpu_kernels(x):
        return True
    if torch.compiler.is_compiling():
        # Imported here, because it loads the compiler.
        from ..patching.graph_breaks import answer

        return bool(answer(_is_served, entry.operator, x.device, x.dtype, format.name))
    return _is_served(entry.operator, x.device, x.dtype, format.name)


def _is_served(operator: str, device: torch.device, dtype: torch.dtype, format: str) -> bool:
    reason = refusal(device, entry_points()[operator], dtype=dtype, format=format)
    if reason and device.type == "cuda":
        tell_now(f"prefillkit unpacks weights at each use because of {reason}", strict=False)
    return not reason


def as_under_autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def unpacked(codes: Tensor, scales: Tensor, format: Format, dtype: torch.dtype) -> Tensor:
    """From the bytes of a PackedLinear, or of a stack of them."""
    return reference.decode(codes, scales.view(format.scales), format.codes, dtype)


class PackedLinear(nn.Module):
    """Like an `nn.Linear` with `n_groups` diagonal blocks, for inference. It is made on meta.

    Codes and scales are held as bytes, which `to(dtype)` leaves alone. Nothing is called `weight`,
    so no other library can take them for one.
    """

    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None
    #: How often any of them has been changed or moved. It spares a decode step asking each.
    changes: ClassVar[int] = 0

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
        x = as_under_autocast(x)
        if not has_kernel(LINEAR, x, self.format):
            output = self._in_torch(x)
        elif self.n_groups is None:
            return linear(x, codes, scales, bias)
        else:
            groups = x.unbind(-2), codes.chunk(self.n_groups), scales.chunk(self.n_groups)
            output = torch.stack([linear(*group) for group in zip(*groups, strict=True)], dim=-2)
        return output if bias is None else output + bias.to(output.dtype)

    def _in_torch(self, x: Tensor) -> Tensor:
        weight = unpacked(self.codes, self.scales, self.format, x.dtype)[:, : self.in_features]
        if self.n_groups is None:
            return nn.functional.linear(x, weight)
        return torch.einsum("...gk,gnk->...gn", x, torch.unflatten(weight, 0, (self.n_groups, -1)))

    def __setattr__(self, name: str, value: Any) -> None:
        PackedLinear.changes += 1
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """An expert may hold views of a stack, all of which `pickle` would write for each."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        held = own_buffers(self)
        views = {name: t for name, t in held.items() if t.untyped_storage().nbytes() > t.nbytes}
        alone = held | {name: view.clone() for name, view in views.items()}
        return {name: alone if value is held else value for name, value in state.items()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        PackedLinear.changes += 1
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        if self.codes.dtype != torch.uint8:
            raise RuntimeError(f"packed weights were cast to {self.codes.dtype}: load them again")
        return self.codes.view(self.format.codes), self.scales.view(self.format.scales), self.bias

    def extra_repr(self) -> str:
        kind = self.format.name.upper()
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
