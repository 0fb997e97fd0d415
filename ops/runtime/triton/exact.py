"""Products on the bf16 tensor cores that lose nothing of an fp16 or fp32 operand."""

import triton
import triton.language as tl


@triton.jit
def _peel(x: tl.tensor) -> tl.tensor:
    """The leading eight bits of fp32 values, and the exact rest."""
    head = (x.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return head.to(tl.bfloat16), tl.where(x == head, 0.0, x - head)


@triton.jit
def _pieces(x: tl.tensor) -> tl.tensor:
    """bf16 values that add up to x, the largest first."""
    if x.dtype == tl.bfloat16:
        pieces = (x,)
    else:
        first, rest = _peel(x.to(tl.float32))
        second, last = _peel(rest)
        pieces = (first, second) if x.dtype == tl.float16 else (first, second, last.to(tl.bfloat16))
    return pieces


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b in fp32. The small terms come first, and those that fp32 would lose are left out."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        total = tl.dot(a, b)
    else:
        left, right = _pieces(a), _pieces(b)
        total = None
        for i in tl.static_range(len(left) - 1, -1, -1):
            for j in tl.static_range(len(right) - 1, -1, -1):
                if i + j <= 3:
                    total = tl.dot(left[i], right[j], total)
    return total
