"""FP4, FP8 and E8M0 bytes as floats, by moving bits. sm_80 has no conversion for any of them.

A code's exponent and fraction go to the low end of a bf16's exponent. That is its value times a
fixed power of two, subnormal codes included, which one multiplication undoes. All of it works on
pairs of bf16 in one register, which Triton's own operations do not reliably do.
"""

import triton
import triton.language as tl

_START = "{ .reg .b32 low, high, pair, huge, factor, zero; mov.b32 zero, 0x80008000;"


def _times(result: str, operand: str, bf16: str) -> str:
    return f"mov.b32 factor, 0x{bf16}{bf16}; fma.rn.bf16x2 {result}, {operand}, factor, zero;"


def _fp4_pair(n: int) -> str:
    """$n from byte n's nibbles in `low` and `high`, times its pair of scales."""
    return (
        # An 8 selects a zero byte. The product puts each nibble at bit 6, and its sign at bit 15.
        f"prmt.b32 pair, low, high, 0x8{4 + n}8{n};"
        "mul.lo.u32 pair, pair, 0x1040; and.b32 pair, pair, 0x81c081c0;"
        f"{_times('pair', 'pair', '7e80')} fma.rn.bf16x2 ${n}, pair, ${5 + n}, zero;"
    )


def _fp8_pair(n: int) -> str:
    """$n from bytes 2n and 2n + 1 of `low`."""
    return (
        # The bytes are widened with their signs, and shifted into place.
        f"prmt.b32 pair, low, 0, {0x9180 + 0x2222 * n:#x};"
        "mul.lo.u32 pair, pair, 16; and.b32 pair, pair, 0x87f087f0;"
        # NaN's code gives 480. Only that overflows times 1.125 * 2^119, and infinity * 0 is NaN.
        f"{_times('pair', 'pair', '7b80')} {_times('huge', 'pair', '7b10')}"
        f"fma.rn.bf16x2 ${n}, huge, zero, pair;"
    )


_NIBBLES = "and.b32 low, $4, 0x0f0f0f0f; shr.u32 high, $4, 4; and.b32 high, high, 0x0f0f0f0f;"
_FP4 = tl.constexpr(f"{_START}{_NIBBLES}{''.join(map(_fp4_pair, range(4)))} }}")
_FP8_BY_TWO = tl.constexpr(f"{_START} cvt.u32.u16 low, $1; {_fp8_pair(0)} }}")
_FP8_BY_FOUR = tl.constexpr(f"{_START} mov.b32 low, $2; {_fp8_pair(0)}{_fp8_pair(1)} }}")


@triton.jit
def _e8m0_pairs(scales: tl.tensor) -> tl.tensor:
    """Each as two bf16. Code 0 is subnormal there, and 255 has to be NaN and not infinity."""
    code = scales.to(tl.uint32)
    return code * 0x00800080 | tl.where((code == 0) | (code == 255), 0x00400040, 0)


@triton.jit
def _bf16(pairs: tl.tensor) -> tl.tensor:
    return pairs.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def scale_in_fp32(scales: tl.tensor) -> tl.tensor:
    if scales.dtype == tl.uint8:
        scales = (_e8m0_pairs(scales) << 16).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def from_fp4(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """[..., K / 2] bytes as [..., K] bf16, times [..., K / 32] E8M0 scales unless None."""
    if scales is None:
        factors = tl.full(codes.shape, 0x3F803F80, tl.uint32)
    else:
        factors, _ = tl.broadcast(tl.expand_dims(_e8m0_pairs(scales), -1), tl.arange(0, 16))
    operands = codes, factors.reshape(codes.shape)
    pairs = tl.inline_asm_elementwise(_FP4, "=r,=r,=r,=r,r,r,r,r,r", operands, tl.uint32, True, 4)
    return tl.interleave(_bf16(pairs), _bf16(pairs >> 16))


@triton.jit
def from_fp8(codes: tl.tensor, BY_TWO: tl.constexpr) -> tl.tensor:
    """As bf16. BY_TWO if a thread's bytes lie in twos, and not in fours."""
    if BY_TWO:
        values = tl.inline_asm_elementwise(_FP8_BY_TWO, "=r,h", [codes], tl.bfloat16, True, 2)
    else:
        values = tl.inline_asm_elementwise(_FP8_BY_FOUR, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    return values
