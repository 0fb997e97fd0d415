"""On a chip with AMX, torch's bf16 products are several times faster than any in vectors."""

import os
from contextlib import suppress

from ..torch_private import has_amx
from .cpu import CpuBackend


def _torch_uses_tiles() -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    return has_amx() and any(word in limit.upper() for word in ("AMX", "DEFAULT", "ALL"))


def _kernels_use_tiles() -> bool:
    # The first call of an operator says why the library or the level is not there.
    with suppress(OSError, ValueError):
        return CpuBackend().isa == "amx"
    return False


# Settled once, so that torch.compile can trace the question.
_TORCH_USES_TILES = _torch_uses_tiles()
_KERNELS_USE_TILES = _TORCH_USES_TILES and _kernels_use_tiles()


def torch_is_faster_in_bf16(*, kernel_has_tiles: bool = False) -> bool:
    """Whether to leave a bf16 product of many rows to torch.

    `kernel_has_tiles` says that our kernel for it uses AMX at the `amx` level.
    """
    return _TORCH_USES_TILES and not (kernel_has_tiles and _KERNELS_USE_TILES)
