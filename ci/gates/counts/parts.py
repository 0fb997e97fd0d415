"""Parts of DeepSeek-V4 that have targets of their own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from prefillkit.models.deepseek_v4.masks import PADDING, sparse_masks
from prefillkit.models.linear.packed import Format, PackedLinear
from prefillkit.models.patching.call import Call

from .features import TOKENS, Counted, Run
from .models import FP4_BLOCKS, FP8_BLOCKS

#: V4-Flash's layers, and the shape of an expert's matrix.
LAYERS, MATRIX = 43, (2048, 4096)


def _activations(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def _indexed_attention(run: Run) -> Counted:
    decoder, hidden = run.model.eval().model, _activations(1, TOKENS, run.model.config.hidden_size)
    positions = run.tensor(torch.arange(TOKENS)[None])
    masks = sparse_masks(Call(decoder, {"inputs_embeds": hidden}))
    if not run.is_patched:
        dense = masking_utils.create_sliding_window_causal_mask(decoder.config, hidden, None, None)
        masks = {"sliding_attention": dense, "compression": masks["compression"]}
    rotations = {"compress": decoder.rotary_emb(hidden, positions, "compress")}
    call = {"position_embeddings": rotations, "position_ids": positions, "attention_mask": masks}
    return torch.no_grad()(partial(decoder.layers[1].self_attn, hidden_states=hidden, **call))


class _Idle(nn.Module):
    def __init__(self, result: Callable[[Tensor], object] = lambda hidden: hidden) -> None:
        super().__init__()
        self._result = result

    def forward(self, hidden_states: Tensor, **_: object) -> object:
        return self._result(hidden_states)


def _hyper_connections(run: Run) -> Counted:
    """Those of the whole model: a layer whose blocks do nothing runs once for each."""
    decoder = run.model.eval().model
    layer = copy.deepcopy(decoder.layers[0])
    layer.mlp = layer.input_layernorm = layer.post_attention_layernorm = _Idle()
    layer.self_attn = _Idle(lambda hidden: (hidden, None))

    @torch.no_grad()
    def step() -> Any:
        streams = _activations(1, 1, decoder.config.hc_mult, decoder.config.hidden_size)
        for _ in range(LAYERS):
            streams = layer(streams, attention_mask={PADDING: None})
        return decoder.hc_head(streams)

    return step


def packed_bytes(format: Format) -> int:
    return sum(each.nbytes for each in PackedLinear(MATRIX, format).buffers())


def _matrix(format: Format, run: Run) -> Counted:
    floats = nn.Linear(MATRIX[1], MATRIX[0], bias=False, device="meta", dtype=torch.bfloat16)
    layer = PackedLinear(MATRIX, format) if run.is_patched else floats
    call = torch.no_grad()(partial(layer, _activations(1, 1, MATRIX[1])))
    call()  # The first uploads the tables.
    return call


PARTS: dict[str, Callable[[Run], Counted]] = {
    "indexed attention": _indexed_attention,
    "a token's hyper-connections": _hyper_connections,
    "an FP4 matrix": partial(_matrix, FP4_BLOCKS),
    "an FP8 matrix": partial(_matrix, FP8_BLOCKS),
}
