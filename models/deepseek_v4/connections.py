"""A DeepSeek-V4 layer around its two blocks: the hyper-connections, fused where they can be."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.hyper_connection import (
    MOST_STREAMS,
    hyper_collapse,
    hyper_expand,
    plain_backward,
    reference,
)
from ...ops.hyper_connection.native import COLLAPSE, EXPAND
from ..patching.derivatives import with_plain_backward
from ..patching.modules import can_skip
from ..patching.stand_in import StandIn
from .kernel_limits import replaces_stock
from .norms import UNWEIGHTED, normalise

_hyper_collapse = partial(with_plain_backward, hyper_collapse, plain_backward.hyper_collapse)
_hyper_expand = partial(with_plain_backward, hyper_expand, plain_backward.hyper_expand)


def run_layer(layer: Any, streams: Tensor, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
    """The forward of a DeepseekV4DecoderLayer. The keywords are its attention's."""
    if not _suits(layer, streams):
        return type(layer).forward(layer, streams, input_ids, **kwargs)
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        # As the stock forward does. Running again would write to the cache again.
        kwargs["cache"] = None
        run = partial(_run_blocks, layer, input_ids=input_ids, **kwargs)
        return layer._gradient_checkpointing_func(run, streams)
    return _run_blocks(layer, streams, input_ids, **kwargs)


def _run_blocks(layer: Any, streams: Tensor, input_ids: Tensor | None, **kwargs: Any) -> Tensor:
    post, comb, hidden = _collapse(layer.attn_hc, streams)
    hidden = normalise(layer.input_layernorm, hidden)
    streams = _expand(
        layer, streams, layer.self_attn(hidden_states=hidden, **kwargs)[0], post, comb
    )
    post, comb, hidden = _collapse(layer.ffn_hc, streams)
    hidden = normalise(layer.post_attention_layernorm, hidden)
    return _expand(layer, streams, layer.mlp(hidden, input_ids=input_ids), post, comb)


class FusedHead(StandIn):
    """Stands in for the forward of a DeepseekV4HyperHead."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        head, norm = self.layer, self.layer.input_norm
        weights = head.hc_fn, head.hc_base, head.hc_scale
        usual = not kwargs and len(args) == 1 and can_skip(norm, UNWEIGHTED)
        if not usual or not _suits(head, args[0], *weights) or args[0].shape[2] != head.hc_mult:
            return self.stock(*args, **kwargs)
        out, _ = _hyper_collapse(
            args[0].flatten(0, 1), *weights, 0, norm.variance_epsilon, head.eps
        )
        return torch.unflatten(out, 0, args[0].shape[:2])


def _suits(module: Any, streams: Tensor, *weights: Tensor) -> bool:
    return (
        replaces_stock(COLLAPSE, module, streams, *weights)
        and streams.ndim == 4
        and streams.shape[2] <= MOST_STREAMS
        and not torch.is_autocast_enabled(streams.device.type)
    )


def _collapse(connection: Any, streams: Tensor) -> tuple[Tensor, ...]:
    if not can_skip(connection, "DeepseekV4HyperConnection"):
        return tuple(connection(streams))
    weights, norm = (connection.fn, connection.base, connection.scale), connection.input_norm
    if not can_skip(norm, UNWEIGHTED) or not _suits(connection, streams, *weights):
        return tuple(connection(streams))
    options = connection.hc_sinkhorn_iters, norm.variance_epsilon, connection.hc_eps
    out, mixing = _hyper_collapse(streams.flatten(0, 1), *weights, *options)
    batch, length, count, width = streams.shape
    mixing = mixing.view(batch, length, 1 + count, count)
    return mixing[:, :, 0], mixing[:, :, 1:], out.view(batch, length, width)


def _expand(layer: Any, streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    # A hook may have returned something that broadcasts.
    batch, length, count, width = streams.shape
    update, post = update.expand(batch, length, width), post.expand(batch, length, count)
    tensors = streams, update, post, comb.expand(batch, length, count, count)
    expand = _hyper_expand if replaces_stock(EXPAND, layer, *tensors) else reference.hyper_expand
    return expand(*(tensor.flatten(0, 1) for tensor in tensors)).view(streams.shape)
