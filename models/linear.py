"""Linear layers on the fastest fp32 matmul that torch has, where its own choice is slower.

Without a 16-bit kernel for the CPU, torch computes each output as a separate dot product, several
times slower than in fp32. And on AMD chips with AVX-512, its MKL is slower than its oneDNN. All of
these sum in fp32 and round once, so only the order of the sum differs.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..ops.runtime.registration import register
from .stand_in import StandIn, is_plain_cpu_tensor, needs_gradients

#: With fewer rows, widening the weight costs more than the faster matmul saves.
_MIN_ROWS = 16
#: The weight is widened this many outputs at a time, and the input this many rows. That keeps
#: the matmul at full speed, and the fp32 copies small at any length and vocabulary.
_TILE_OUTPUTS, _TILE_ROWS = 512, 2048
#: With a smaller weight, calling oneDNN costs more than it saves.
_MIN_ONEDNN_WEIGHTS = 1 << 18


def _dtypes_without_a_kernel() -> tuple[torch.dtype, ...]:
    queries = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    # A torch that was built without oneDNN lacks the queries too.
    return tuple(
        dtype
        for dtype, query in queries.items()
        if not getattr(torch.ops.mkldnn, query, lambda: False)()
    )


def _mkl_is_slow() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


_PREFERS_ONEDNN = _mkl_is_slow()
_SLOW_DTYPES = _dtypes_without_a_kernel() + ((torch.float32,) if _PREFERS_ONEDNN else ())


def reroute_linears(model: nn.Module) -> None:
    for module in model.modules():
        # A subclass has a forward of its own, and an accelerator would only pay for the detour.
        if type(module) is nn.Linear and all(p.is_cpu for p in module.parameters()):
            Fp32Linear.install(module)


class Fp32Linear(StandIn):
    """Stands in for the forward of an `nn.Linear`."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        weight, bias = self.layer.weight, self.layer.bias
        if kwargs or len(args) != 1 or not _can_reroute(args[0], weight, bias):
            return self.stock(*args, **kwargs)
        return _fp32_linear(args[0], weight, bias)


def _can_reroute(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Anything unusual is left to torch, which also words the error if there is one."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        x.dtype in _SLOW_DTYPES
        and x.dim() > 1
        and all(is_plain_cpu_tensor(t) and t.dtype == x.dtype for t in tensors)
        and x.numel() >= _MIN_ROWS * weight.shape[1] > 0
        and x.shape[-1] == weight.shape[1]
        and not needs_gradients(*tensors)
        and not torch.is_autocast_enabled("cpu")
    )


def _allocate(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _PREFERS_ONEDNN and torch.backends.mkldnn.enabled and weight.numel() >= _MIN_ONEDNN_WEIGHTS:
        bias = None if bias is None else bias.contiguous()
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output
    return linear(x, weight, bias)


def _kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype == torch.float32:
        return _multiply(x, weight, bias).contiguous()
    output = _allocate(x, weight)
    inputs, outputs = (torch.split(t.flatten(0, -2), _TILE_ROWS) for t in (x, output))
    for rows, results in zip(inputs, outputs, strict=True):
        rows = rows.float()
        for start in range(0, len(weight), _TILE_OUTPUTS):
            tile = slice(start, start + _TILE_OUTPUTS)
            offset = None if bias is None else bias[tile].float()
            results[:, tile] = _multiply(rows, weight[tile].float(), offset)
    return output


# An operator, so that torch.compile does not unroll the tiles.
_fp32_linear = register("_fp32_linear", _kernel, _allocate)
