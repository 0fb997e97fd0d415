"""What this CPU has, and where torch's matmuls are slow on it. dense.py asks once."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from ...ops.runtime.library.cpu import CpuBackend
from ...ops.runtime.torch_private import has_avx512, has_avx512_bf16, onednn_has


def _bf16_is_emulated() -> bool:
    """oneDNN claims bf16 on all of AVX-512: on Skylake to Ice Lake too, or when held to them."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    held = limit.upper() in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return has_avx512() and (held or not has_avx512_bf16())


def dtypes_without_a_kernel() -> tuple[torch.dtype, ...]:
    has_bf16 = onednn_has("bf16") and not _bf16_is_emulated()
    has_kernel = {torch.bfloat16: has_bf16, torch.float16: onednn_has("fp16")}
    return tuple(dtype for dtype, has in has_kernel.items() if not has)


def mkl_is_slow() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


def level() -> str:
    # The first call of an operator says why the library or the level is not there.
    with suppress(OSError, ValueError):
        return CpuBackend().isa
    return ""
