"""The forward of transformers' full-attention layer.

The decoder has vetted the call. Given another mask than a `Reach`, the layer runs the stock code.
"""

from functools import partial
from typing import Any

from torch import Tensor

from ..growing import extend
from ..linear.matmuls import Fp32Matmuls
from ..patching.call import by_name, cache_in
from ..patching.classes import class_name
from ..patching.derivatives import is_exporting
from ..patching.modules import can_skip
from .attend import attend, has_kernel, run_kernel
from .attention_layer import run_attention
from .branches import attend_branches
from .indexer import choose_tokens
from .reach import Reach

_POSITIONAL = ("hidden_states", "position_embeddings", "attention_mask", "cache")


class FusedAttention(Fp32Matmuls):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(_POSITIONAL, args, kwargs)
        if given is None or not isinstance(reach := given.get("attention_mask"), Reach):
            return super().run(*args, **kwargs)
        layer, hidden, rotation = self.layer, given["hidden_states"], given["position_embeddings"]
        if reach.counts is None:
            step = partial(
                _attend_to_trunk if reach.trunk else _attend_to_all, reach, cache_in(given)
            )
        elif has_kernel(layer, hidden) and not is_exporting():
            step = partial(_attend_to_chosen, reach, cache_in(given), hidden, rotation)
        else:
            return super().run(**given | {"attention_mask": reach.counts.to(hidden.device)})
        return run_attention(layer, hidden, rotation, step), None


def _attend_to_all(reach: Reach, cache: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(layer, q, *_with_cached(reach, cache, layer, k, v), reach)


def _attend_to_trunk(
    reach: Reach, cache: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    sizes = [reach.trunk, q.shape[1] - reach.trunk]
    (trunk_k, k), (trunk_v, v) = k.split_with_sizes(sizes, 1), v.split_with_sizes(sizes, 1)
    shared = _with_cached(reach, cache, layer, trunk_k, trunk_v)
    return attend_branches(layer, q, k, v, shared, reach)


def _attend_to_chosen(
    reach: Any,
    cache: Any,
    hidden: Tensor,
    rotation: Any,
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    k, v = _with_cached(reach, cache, layer, k, v)
    if can_skip(indexer := layer.indexer, class_name(layer).replace("Attention", "QSAIndexer")):
        columns = choose_tokens(indexer, hidden, rotation, reach.counts, cache)
    else:
        inputs = {"hidden_states": hidden, "position_embeddings": rotation, "cache": cache}
        columns = indexer(**inputs, attention_mask=reach.counts)
    if columns is not None:
        return run_kernel(layer, q, k, v, indices=columns)
    heads = attend(layer, q, k, v, reach)
    # Padding chooses no tokens.
    return heads if reach.valid is None else heads * reach.valid[:, -q.shape[1] :, None, None]


def _with_cached(
    reach: Reach, cache: Any, layer: Any, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    if cache is None:
        return k, v
    k, v = extend(cache, layer.layer_idx, k.transpose(1, 2), v.transpose(1, 2))
    if reach.used is not None:
        k, v = k[:, :, : reach.used], v[:, :, : reach.used]
    return k.transpose(1, 2), v.transpose(1, 2)
