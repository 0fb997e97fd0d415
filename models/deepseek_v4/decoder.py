"""The stand-in of a DeepseekV4Model."""

from typing import Any

import torch

from ..patching.arguments import unknown_arguments
from ..patching.branches import Branches
from ..patching.call import Call
from ..patching.chunks import can_cut, run_in_chunks
from ..patching.decoder import DecoderStandIn
from ..patching.layout import Layout
from .branches import least_trunk
from .chunks import chunk_size
from .layers import reason_for_stock
from .masks import (
    BRANCHES,
    are_sparse,
    has_compressors,
    obstacle_to_sparse,
    packed_masks,
    sparse_masks,
)

#: Its cache keeps the last columns, tokens or not.
COUNTS_PADDING = "DeepSeek-V4's sliding window"


class SparseDecoder(DecoderStandIn):
    slower = "attention"

    def cannot_pack(self, call: Call, layout: Layout) -> str | None:
        reasons = (reason_for_stock(layer.self_attn) for layer in self.layer.layers)
        return obstacle_to_sparse(call) or next(filter(None, reasons), None)

    def cannot_skip_gaps(self, call: Call, layout: Layout) -> str | None:
        # A caller's own mask sets the window itself.
        return None if call.has_prepared_mask else COUNTS_PADDING

    def least_trunk(self, call: Call) -> int | None:
        return None if self.cannot_pack(call, Layout()) else least_trunk(self.layer)

    def branch_masks(self, call: Call, row: Branches) -> dict[str, Any]:
        counts = torch.arange(row.text + 1, device=row.bounds.device)[None]
        return sparse_masks(call) | {BRANCHES: row, "compression": counts}

    def run_batch(self, call: Call, layout: Layout) -> Any:
        if are_sparse(call.mask):
            return self.stock(**call.given)
        if isinstance(call.mask, torch.Tensor) and call.mask.ndim == 2:
            call = call.changed(attention_mask=call.mask != 0)
        if layout.starts is not None:
            offsets = layout.offsets()
            positions = offsets if call.positions is None else call.positions
            masks = packed_masks(call, layout.valid, offsets)
            return self.stock(**call.changed(attention_mask=masks, position_ids=positions).given)
        # A split prefill has forwards of its own in the layers, and they need no masks.
        if isinstance(call.mask, dict) and all(each is None for each in call.mask.values()):
            return self.stock(**call.given)
        is_4d = isinstance(call.mask, torch.Tensor) and call.mask.ndim == 4
        if is_4d and has_compressors(call.config):
            raise ValueError("attention_mask is 4-D, and DeepSeek-V4's compressors take a 2-D one")
        if reason := _reason_for_stock(call):
            self.fall_back(reason)
            return self.stock(**call.given)
        if (size := chunk_size(call)) and can_cut(call):
            return run_in_chunks(call, size, self._run_sparse)
        return self._run_sparse(call)

    def _run_sparse(self, call: Call) -> Any:
        return self.stock(**call.given | {"attention_mask": sparse_masks(call)})


def _reason_for_stock(call: Call) -> str | None:
    if unknown := unknown_arguments(call.given):
        return f"the unknown argument {unknown}"
    return "torch.compile" if torch.compiler.is_compiling() else obstacle_to_sparse(call)
