"""Compiles a launch's kernel for a chip, which need not be present.

The specialisation is decided here and not by `kernel[grid](...)`, so that a GPU, the emulator and
the gate all get the same code.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from .plan import ALIGNMENT, Argument, Count, Launch, View

_POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}
CONSTANT = "constexpr"
#: A parameter's type, and then its value if it is a constant, or else whether it is aligned.
_Kind = tuple[str, object]


def _kind(value: Argument, is_constant: bool) -> _Kind:
    if isinstance(value, View):
        return _POINTERS[value.dtype], (value.phase + value.offset) % ALIGNMENT == 0
    if is_constant or value is None or isinstance(value, str):
        return CONSTANT, value
    if isinstance(value, float):
        return "fp32", False
    width = "i32" if abs(value) < 1 << 31 else "i64"
    if isinstance(value, Count):
        return width, False
    return (CONSTANT, 1) if value == 1 else (width, value % ALIGNMENT == 0)


def compiled(
    package: str, launch: Launch, architecture: int, device: torch.device
) -> tuple[Any, list[Argument]]:
    """Triton's compiled kernel, which binds to its first device, and the arguments in its order."""
    function = getattr(import_module(f"{package}.kernels"), launch.kernel)
    values = [launch.value(name) for name in function.arg_names]
    kinds = tuple(_kind(v, p.is_constexpr) for v, p in zip(values, function.params, strict=True))
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    return _compile(function, kinds, architecture, device, **options), values


@cache
def _compile(
    function: Any, kinds: tuple[_Kind, ...], architecture: int, _: object, **options: int | None
) -> Any:
    signature, constants, hints = {}, {}, {}
    for place, (name, (kind, detail)) in enumerate(zip(function.arg_names, kinds, strict=True)):
        signature[name] = kind
        if kind == CONSTANT:
            constants[name] = detail
        elif detail:
            hints[place,] = [["tt.divisibility", ALIGNMENT]]
    source = ASTSource(function, signature, constants, hints)
    # The kernels say where they fuse, so that they round alike in every release of Triton.
    options["enable_fp_fusion"] = False
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)
