"""The forward of transformers' full-attention layer.

The decoder has vetted the call. Given another mask than a `Reach`, the layer runs the stock code.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..growing import extend
from ..linear.matmuls import Fp32Matmuls
from ..patching.call import by_name, cache_in
from ..patching.derivatives import is_exporting
from .attend import attend, has_kernel, run_kernel
from .attention_layer import run_attention
from .branches import attend_branches
from .indexer import can_skip_indexer, choose_in_branches, choose_tokens
from .reach import Reach

_POSITIONAL = ("hidden_states", "position_embeddings", "attention_mask", "cache")


class FusedAttention(Fp32Matmuls):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(_POSITIONAL, args, kwargs)
        if given is None or not isinstance(reach := given.get("attention_mask"), Reach):
            return super().run(*args, **kwargs)
        layer, hidden, rotation = self.layer, given["hidden_states"], given["position_embeddings"]
        if reach.counts is not None and (is_exporting() or not has_kernel(layer, hidden)):
            if reach.branches is not None:
                raise ValueError("forward_branches cannot give this model such derivatives")
            return super().run(**given | {"attention_mask": reach.counts.to(hidden.device)})
        step = _attend if reach.branches is None else _attend_to_trunk
        inputs = reach, cache_in(given), hidden, rotation
        return run_attention(layer, hidden, rotation, partial(step, *inputs)), None


def _attend(
    reach: Reach, cache: Any, hidden: Tensor, rotation: Any, layer: Any, *qkv: Tensor
) -> Tensor:
    q, k, v = qkv
    k, v = _with_cached(reach, cache, layer, k, v)
    if reach.counts is None:
        return attend(layer, q, k, v, reach)
    if can_skip_indexer(layer):
        columns = choose_tokens(layer.indexer, hidden, rotation, reach.counts, cache)
    else:
        inputs = {"hidden_states": hidden, "position_embeddings": rotation, "cache": cache}
        columns = layer.indexer(**inputs, attention_mask=reach.counts)
    if columns is not None:
        return run_kernel(layer, q, k, v, indices=columns)
    heads = attend(layer, q, k, v, reach)
    # Padding chooses no tokens.
    return heads if reach.valid is None else heads * reach.valid[:, -q.shape[1] :, None, None]


def _attend_to_trunk(
    reach: Any, cache: Any, hidden: Tensor, rotation: Any, layer: Any, *qkv: Tensor
) -> Tensor:
    row, (q, k, v) = reach.branches, qkv
    (trunk, own), (k, v) = row.cut(q), _with_cached(reach, cache, layer, k, v)
    text_k, text_v = k[:, : -own.shape[1]], v[:, : -own.shape[1]]
    for_trunk = for_own = None
    if reach.counts is not None:
        indexer = layer.indexer
        for_trunk, for_own = choose_in_branches(indexer, hidden, rotation, reach.counts, cache, row)
    heads = (
        attend(layer, trunk, text_k, text_v, Reach(window=reach.window))
        if for_trunk is None
        else run_kernel(layer, trunk, text_k, text_v, indices=for_trunk),
        attend_branches(layer, own, k, v, row, reach.window)
        if for_own is None
        else run_kernel(layer, own, k, v, indices=for_own),
    )
    return torch.cat(heads, 1)


def _with_cached(
    reach: Reach, cache: Any, layer: Any, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    if cache is None:
        return k, v
    k, v = extend(cache, layer.layer_idx, k.transpose(1, 2), v.transpose(1, 2))
    if reach.used is not None:
        k, v = k[:, :, : reach.used], v[:, :, : reach.used]
    return k.transpose(1, 2), v.transpose(1, 2)
