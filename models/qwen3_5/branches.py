"""Both mixers on one row that holds the end of a text, its trunk, and then that text's branches.

Nothing passes between layers but the row, so this works under checkpointing too. A cache, if there
is one, has the text before the trunk, and is of no use afterwards.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import ops
from .. import caches
from .attend import attend, has_kernel, run_kernel
from .mixer import Tokens, convolution_options, gate_options, mix
from .reach import Reach


def mix_branches(layer: Any, hidden: Tensor, reach: Reach, cache: Any) -> Tensor:
    output: Tensor = mix(
        layer, hidden, partial(_convolve, reach, cache), partial(_rule, reach, cache)
    )
    return output


def attend_branches(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, shared: tuple[Tensor, Tensor], reach: Any
) -> Tensor:
    """k and v are the branches' own. `shared` has those of the whole text."""
    trunk, q = q.split_with_sizes([reach.trunk, k.shape[1]], 1)
    alone = Reach(window=reach.window)
    heads = [attend(layer, trunk, *shared, alone)]
    if has_kernel(layer, q, k, v):
        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), reach.bounds)
        options |= {"prefix_k": shared[0][0].to(q.dtype), "prefix_v": shared[1][0].to(q.dtype)}
        return torch.cat([*heads, run_kernel(layer, q, k, v, window=reach.window, **options)], 1)
    sizes = reach.bounds.diff().tolist()
    for own_q, *own in zip(*(t.split_with_sizes(sizes, 1) for t in (q, k, v)), strict=True):
        keys, values = (torch.cat(pair, 1) for pair in zip(shared, own, strict=True))
        heads.append(attend(layer, own_q, keys, values, alone))
    return torch.cat(heads, 1)


def _convolve(reach: Any, cache: Any, layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kept, history = layer.conv_kernel_size - 1, caches.conv_state(cache, layer.layer_idx)
    before = mixed.new_zeros(1, mixed.shape[2], kept) if history is None else history[..., -kept:]
    last = mixed[:, max(reach.trunk - kept, 0) : reach.trunk].mT
    after = torch.cat([before, last], 2)[..., -kept:].expand(len(reach.bounds) - 1, -1, -1)
    q, k, v = ops.causal_conv1d_qkv(
        mixed.squeeze(0),
        layer.conv1d.weight,
        cu_seqlens=pad(reach.bounds + reach.trunk, (1, 0)),
        initial_states=torch.cat([before, after]),
        **convolution_options(layer),
    )
    return q[None], k[None], v[None]


def _rule(reach: Any, cache: Any, layer: Any, tokens: Tokens) -> Tensor:
    rule: Any = partial(ops.chunk_gated_delta_rule, **gate_options(layer))
    sizes = [reach.trunk, tokens[0].shape[1] - reach.trunk]
    trunk, branches = zip(*(t.split_with_sizes(sizes, 1) for t in tokens), strict=True)
    state = caches.recurrent_state(cache, layer.layer_idx)
    heads, state = rule(*trunk, initial_state=state, output_final_state=True)
    states = state.expand(len(reach.bounds) - 1, -1, -1, -1)
    return torch.cat([heads, rule(*branches, initial_state=states, cu_seqlens=reach.bounds)[0]], 1)
