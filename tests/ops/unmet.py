"""The CPU's kernels as those of a device that nobody has met, where one may be wrong."""

import ctypes

from prefillkit.ops.runtime.library.abi import DTYPE_CODES
from prefillkit.ops.runtime.library.cpu import CpuBackend


class Unmet(CpuBackend):
    checks_first_use = True

    def __init__(self, wrong=None, only=None):
        """The entry point `wrong` gets one output wrong: in any dtype, or `only` in that one."""
        super().__init__()
        self.wrong, self.only = wrong, only

    def run(self, entry, args, device):
        super().run(entry, args, device)
        if entry == self.wrong and (not self.only or args.x.dtype == DTYPE_CODES[self.only]):
            ctypes.memset(args.outs[0] if hasattr(args, "outs") else args.out.data, 0x55, 4)
