"""Linear layers on the fastest matmul, where torch's own choice is slower.

Without a 16-bit kernel for the CPU, torch computes each output as a separate dot product, and on
AVX-512 without BF16 it emulates those instructions. Either is several times slower than fp32. On
AMD chips with AVX-512, its MKL is slower than its oneDNN. And its bf16 repacks the weight on every
call. Our kernel takes the weights whose rows are dense. The rest, as in the backward pass, go to
torch's best fp32 matmul. All of these sum in fp32 and round once, so only the order of the sum
differs.

oneDNN has two traps. It compiles code for each new shape and keeps it, at up to 1 MiB a shape, so
it is given only a few numbers of tokens, padded with zeros. And it multiplies a weight that is not
dense in a scalar loop, a thousand times more slowly, so it is never given one.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ...ops import linear as kernels
from ...ops.runtime.library.amx import torch_is_faster_in_bf16
from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.registration import register
from ...ops.runtime.torch_private import onednn_linear
from ..backends import runs_cpu_kernels
from ..patching.classes import stock_class
from ..patching.derivatives import is_exporting, is_plain_tensor, needs_other_derivatives
from ..patching.stand_in import StandIn
from . import chip

#: With fewer rows, a faster matmul saves less than it costs to call or to widen for.
MIN_ROWS = 16
#: Our kernel gains on fewer too, from this many products, but for a single 16-bit row.
_MIN_PRODUCTS = 1 << 20
#: The weight is widened this many elements at a time, and the input this many rows. The matmul
#: repacks both for each tile, so smaller ones are slower. These bound the copies at any size.
_TILE_WEIGHTS, _TILE_ROWS = 1 << 22, 2048
#: A narrow weight would otherwise give a large tile of outputs.
_TILE_OUTPUTS = 4096
#: With a smaller weight or fewer tokens, calling oneDNN costs more than it saves.
_MIN_ONEDNN_WEIGHTS, _MIN_ONEDNN_TOKENS = 1 << 18, 64

_Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_LEVEL = chip.level()
_HAS_BF16_DOTS = _LEVEL == "avx512bf16"
#: Where our kernel is not known to keep up with torch's fp32, it only saves the widening.
_MOST_ROWS = sys.maxsize if _LEVEL.startswith(("avx", "amx")) else 384
_PREFERS_ONEDNN = chip.mkl_is_slow()
_SLOW_DTYPES = chip.dtypes_without_a_kernel() + ((torch.float32,) if _PREFERS_ONEDNN else ())


def reroute_linears(model: nn.Module) -> None:
    for module in model.modules():
        # A subclass has a forward of its own, and an accelerator would only pay for the detour.
        if stock_class(module) is nn.Linear and all(p.is_cpu for p in module.parameters()):
            FastLinear.install(module)


class FastLinear(StandIn):
    """Stands in for the forward of an `nn.Linear`."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return self.stock(*args, **kwargs)
        # Read once: a parametrization computes them at each read, and may keep a state.
        return fastest_linear(args[0], self.layer.weight, self.layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        # Each is needed only for the other's gradient.
        ctx.save_for_backward(
            x if weight.requires_grad else None, weight if x.requires_grad else None
        )
        # autograd lets nobody write to a view that was made in here.
        return _forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        return (
            None if weight is None else input_gradient(grad, weight),
            None if x is None else weight_gradient(rows, x.flatten(0, -2)),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return grad @ weight if _suits_torch(grad) else _fast_linear(grad, weight.T, None)


def weight_gradient(grad: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    if _suits_torch(grad):
        return grad.T @ x if out is None else torch.mm(grad.T, x, out=out)
    found = _fp32_weight_gradient(grad, x)
    return found if out is None else out.copy_(found)


def _suits_torch(grad: Tensor) -> bool:
    # `create_graph=True` is rare, and only torch's own matmul takes it with every option.
    return torch.is_grad_enabled() or grad.dtype not in _SLOW_DTYPES or not grad.numel()


def is_slow(*tensors: Tensor) -> bool:
    """Whether torch is slow on these."""
    return tensors[0].dtype in _SLOW_DTYPES and are_ordinary(*tensors)


def are_ordinary(*tensors: Tensor) -> bool:
    """Anything unusual is left to torch, which words any error."""
    return (
        all(is_plain_tensor(t) and t.is_cpu and t.dtype == tensors[0].dtype for t in tensors)
        and not needs_other_derivatives(*tensors)
        and not torch.is_autocast_enabled("cpu")
    )


def kernel_is_faster(dtype: torch.dtype, rows: int) -> bool:
    return _gains(dtype) and rows <= _MOST_ROWS


def _gains(dtype: torch.dtype) -> bool:
    has_dots = dtype == torch.bfloat16 and _HAS_BF16_DOTS and not torch_is_faster_in_bf16()
    return has_dots or dtype in _SLOW_DTYPES


def fastest_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _can_reroute(input, weight, bias):
        return linear(input, weight, bias)
    multiply: Any = _Linear.apply if gradients.wanted(input, weight, bias) else _forward
    output: Tensor = multiply(input, weight, bias)
    return output


def takes_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `fastest_linear` would call our kernel."""
    return _can_reroute(x, weight, bias) and _suits_kernel(x, weight)


def _can_reroute(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if x.is_nested or weight.dim() != 2:
        return False
    # First, since a decode step asks this of every Linear.
    (outputs, inputs), size = weight.shape, x.numel()
    if size < MIN_ROWS * inputs and size * outputs < _MIN_PRODUCTS:
        return False
    return (
        _gains(x.dtype)
        and x.dim() > 1
        and (bias is None or bias.shape == weight.shape[:1])
        # With one output, preparing the input takes longer than torch's product.
        and outputs > 1
        and x.shape[-1] == inputs > 0
        and _has_rows(x, weight)
        and are_ordinary(*((x, weight) if bias is None else (x, weight, bias)))
    )


def _has_rows(x: Tensor, weight: Tensor) -> bool:
    rows = x.numel() // x.shape[-1]
    if not _is_read_in_place(weight):
        return rows >= MIN_ROWS and x.dtype in _SLOW_DTYPES
    return rows > 1 or x.dtype == torch.float32


def _is_read_in_place(weight: Tensor) -> bool:
    return weight.stride(1) == 1 and runs_cpu_kernels(weight)


def _suits_kernel(x: Tensor, weight: Tensor) -> bool:
    return _is_read_in_place(weight) and x.shape[:-1].numel() <= _MOST_ROWS


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_traced = torch.compiler.is_compiling() or is_exporting()
    return (_fast_linear if is_traced else _kernel)(x, weight, bias)


def _allocate(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _allocate_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad.new_empty(grad.shape[1], x.shape[1])


def _kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _product(x, weight, bias, _multiply)


def _gradient_kernel(grad: Tensor, x: Tensor) -> Tensor:
    """Here the tokens are what is summed over, so both operands are padded."""
    if not _suits_onednn(len(x), grad.shape[1] * x.shape[1]):
        return _product(grad.T, x.T, None, linear)
    return _product(_padded(grad).T, _padded(x).contiguous().T, None, _onednn)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, multiply: _Multiply) -> Tensor:
    if _suits_kernel(x, weight):
        return kernels.linear(x, weight, None, bias)
    if x.dtype == torch.float32:
        return multiply(x, weight, bias).contiguous()
    output, bias = _allocate(x, weight), None if bias is None else bias.float()
    # In multiples of the matmul's own block of 32.
    size = min(max(_TILE_WEIGHTS // weight.shape[1] // 32, 1) * 32, _TILE_OUTPUTS)
    inputs, outputs = (torch.split(t.flatten(0, -2), _TILE_ROWS) for t in (x, output))
    for rows, results in zip(inputs, outputs, strict=True):
        rows = rows.float()
        for start in range(0, len(weight), size):
            tile = slice(start, start + size)
            offset = None if bias is None else bias[tile]
            results[:, tile] = multiply(rows, weight[tile].float(), offset)
    return output


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tokens = x.shape[:-1].numel()
    if not (_suits_onednn(tokens, weight.numel()) and _is_dense(weight)):
        return linear(x, weight, bias)
    output = _onednn(_padded(x.flatten(0, -2)), weight, bias)
    return output[:tokens].view(*x.shape[:-1], -1)


def _suits_onednn(tokens: int, weights: int) -> bool:
    is_large = tokens >= _MIN_ONEDNN_TOKENS and weights >= _MIN_ONEDNN_WEIGHTS
    return _PREFERS_ONEDNN and is_large and bool(torch.backends.mkldnn.enabled)


def _is_dense(matrix: Tensor) -> bool:
    # Not `is_contiguous`, which ignores the stride of a dimension of size 1.
    return matrix.stride() in ((matrix.shape[1], 1), (1, matrix.shape[0]))


def _padded(rows: Tensor) -> Tensor:
    """To 4, 5, 6 or 7 times a power of two. That adds under a quarter, less than oneDNN saves."""
    missing = -len(rows) % (1 << (len(rows).bit_length() - 3))
    return pad(rows, (0, 0, 0, missing)) if missing else rows


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    output: Tensor = onednn_linear(x, weight, bias)
    return output


# Operators, so that torch.compile does not unroll the tiles.
_fast_linear = register("_fast_linear", _kernel, _allocate)
_fp32_weight_gradient = register("_fp32_weight_gradient", _gradient_kernel, _allocate_gradient)
