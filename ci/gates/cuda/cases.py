"""Accuracy cases for the paths that only the CUDA kernels have."""

from dataclasses import replace

from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.gating.case import BF16, FP16, FP32
from prefillkit.ops.sparse_attention.cases import Attention
from prefillkit.ops.transpose_quant.cases import Quant

from ..cases import Case

_LONG = Delta((900, 0, 33, 700), heads=1)
#: So few heads that the sequences are cut into segments.
SPLIT = {
    "ragged": replace(_LONG, unused_rows=300, l2norm=True),
    "fp16-pool": replace(_LONG, dtype=FP16, states="pool", v_first=True, slots=(2, 0, 1, -1)),
    "batched": Delta((768,) * 2, heads=1, batched=True, states="none"),
    "identical-keys": Delta((800,), heads=1, gates="identical-keys"),
    "extreme": Delta((800,), heads=1, gates="extreme", dtype=FP16),
    "fp16-beyond-range": Delta((800,), heads=1, dtype=FP16, scale=1e-3, state_magnitude=1e6),
    "size-72-200": Delta((800,), 1, 1, 72, 200),
}

_PREFILL = Attention(76, 64, 512, window=12, chosen=20, hides=True)
_STEP = Attention(3, 20, 512, window=70, chosen=300, hides=True)
#: A name starts with the last kernel that runs, on a chip of 108 to 148 multiprocessors.
ATTENTION = {
    "attend64": _PREFILL,
    "attend64-fp16": replace(_PREFILL, queries=38, heads=97, size=136, dtype=FP16, selector="none"),
    "attend32": replace(_PREFILL, heads=32, selector="range", entries=30, layout="sliced"),
    "attend32-fp16": replace(_PREFILL, heads=17, size=264, dtype=FP16, selector="none"),
    "attend16": Attention(6, 8, 512, window=128, selector="range", entries=70),
    "attend16-size-8": Attention(12, 1, 8),
    "attend16-negative-scale": Attention(4, scale=-0.3, hides=True),
    "merge": _STEP,
    "merge-fp16-extreme-sinks": replace(_STEP, heads=4, size=72, dtype=FP16, sinks="extreme"),
    "merge-huge-logits": replace(_STEP, heads=4, magnitude=1e4),
    "merge-range": replace(_STEP, heads=4, selector="range", entries=1200),
    "merge-32-parts": Attention(1, 3, 40, chosen=4200),
}

#: A name starts with the kernel that runs. Each limit of each kernel has a case on either side.
NORMS = {
    "norm_narrow-8": Norm((515, 8)),
    "norm_narrow-256": Norm((17, 256), FP16, weight_dtype=FP32),
    "norm_narrow-fp32-128": Norm((17, 128), FP32, weight_dtype=FP16),
    "norm_narrow-strips": Norm((9, 2056), normalises=False, layout="sliced"),
    "norm_narrow-copy": Norm((3, 264), normalises=False, gates=False),
    "norm_wide-264": Norm((3, 264), FP16, layout="sliced"),
    "norm_wide-fp32-132": Norm((3, 132), FP32, weight_dtype=BF16),
    "norm_wide-24576": Norm((2, 24576)),
    "norm_wide-extreme": Norm((6, 1032), values="extreme"),
    "norm_wide-faint": Norm((3, 1032), values="faint"),
    "norm_wide-far": Norm((3, 1032), layout="far"),
    "norm_wide_any-24584": Norm((2, 24584)),
    "norm_wide_any-strided-weight": Norm((3, 1032), layout="every-other"),
    "norm_wide_any-extreme": Norm((6, 41), values="extreme"),
}

_MANY = (1, 0, 2, 40, 1) * 8
_DECODE = Delta((1, 3), states="update")
_OTHERS: dict[str, Conv | Delta | Quant | Attention | Norm] = {
    "long-tiles": Conv((3000, 5, 1300), 4, 8, layout="sliced"),
    "head-dim-8": Conv((5, 40), 3, 2, 8),
    "width-3-fp32-pool": Conv(width=3, pool_dtype=FP32, pool_layout="transposed"),
    "verify-fp32": Conv((3, 20), dtype=FP32, columns=22, history="first", accepted=(2, 19)),
    # Finding a tile's sequence takes one round up to 32 sequences, and three past 1024.
    "1100-sequences": Conv((1, 0, 2, 1) * 274 + (70, 1, 0, 33), 0, 1, 8),
    "40-sequences": Delta(_MANY, heads=1, key_size=64, value_size=16),
    "group-of-6": Delta((40,), 2, 12),
    "size-72-200": Delta((40, 9), 1, 2, 72, 200, v_first=True),
    "size-72-200-k-first": replace(_DECODE, key_size=72, value_size=200),
    "size-72-200-v-first": replace(_DECODE, key_size=72, value_size=200, v_first=True),
    "two-launches": Quant((128, 0) * 1600, 8),
    "two-launches-unaligned": Quant((128,) * 1540, 1),
    **ATTENTION,
    **NORMS,
}


def cuda_cases() -> list[Case]:
    split = [spec.named(f"cuda/split-{name}") for name, spec in SPLIT.items()]
    return split + [spec.named(f"cuda/{name}") for name, spec in _OTHERS.items()]
