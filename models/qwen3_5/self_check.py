"""Whether the fused layers can be relied on for a model, asked before anything in it changes."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...ops.runtime.torch_private import own_parameters, set_members
from .. import caches
from ..patching.classes import class_name, stock_class
from ..patching.stand_in import StandIn
from ..versions import check_on_untested_release
from .classes import MIXERS, NORM_STAND_INS, is_attention, is_decoder, is_mixer
from .full_attention import FusedAttention
from .indexer import counts_tokens
from .linear_attention import FusedForward
from .mixer import check_supported
from .norms import FusedGatedNorm
from .reach import Reach

_WIDTH = 16
_assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def check_mixers(model: nn.Module) -> None:
    """Refuse sizes that the operators lack, and a new transformers whose layer has changed."""
    mixers = [module for module in model.modules() if is_mixer(module)]
    for mixer in mixers:
        check_supported(mixer)
    config = next((module.config for module in model.modules() if is_decoder(module)), None)
    for cls in set(map(stock_class, mixers)):
        check_on_untested_release(cls.__name__, partial(_compare_mixer, cls, config))


def check_attention(model: nn.Module) -> None:
    """Refuse a new transformers whose full attention has changed."""
    for name, layer in {class_name(m): m for m in model.modules() if is_attention(m)}.items():
        check_on_untested_release(name, partial(_compare_attention, layer))


def check_norms(model: nn.Module) -> None:
    """Refuse a new transformers whose norms or MLP have changed."""
    # A grouped norm is not fused, so it cannot speak for its class.
    modules = (module for module in model.modules() if vars(module).get("group_size") is None)
    for name, module in {class_name(module): module for module in modules}.items():
        if stand_in := NORM_STAND_INS.get(name):
            check_on_untested_release(name, partial(_compare_norm, module, stand_in))


def _compare_mixer(cls: Any, config: Any) -> None:
    """On a narrow layer that has the model's own options: a padded prompt, more of it, a step."""
    config = copy.deepcopy(config) or getattr(transformers, MIXERS[cls.__name__])()
    group = config.linear_num_value_heads // config.linear_num_key_heads
    config.hidden_size = _WIDTH
    config.linear_num_key_heads, config.linear_num_value_heads = 2, 2 * group
    # The last, because a layer may ask the cache whether that one has run.
    index = max(i for i, kind in enumerate(config.layer_types) if kind == "linear_attention")
    layer = cls(config, index).float().eval()
    for name, parameter in layer.named_parameters():
        # A slow decay, so that a fault in the carried state shows.
        parameter.normal_(-3.0 if name == "A_log" else 0.0, parameter.shape[-1] ** -0.5)
    pieces = torch.randn(2, 11, _WIDTH, dtype=torch.float32).split_with_sizes([7, 3, 1], dim=1)
    masks = (torch.arange(7) >= torch.tensor([[0], [2]]), None, None)

    def results(forward: Any) -> object:
        cache = transformers.DynamicCache(config=config)
        outputs = [forward(x, cache, mask) for x, mask in zip(pieces, masks, strict=True)]
        # Whatever else the cache's layer tracks must have kept step too.
        tracked = {
            k: v for k, v in vars(cache.layers[index]).items() if isinstance(v, Tensor | int)
        }
        states = caches.conv_state(cache, index), caches.recurrent_state(cache, index)
        return forward(pieces[0]), outputs, states, tracked

    _assert_close(results(FusedForward(layer, None).run), results(layer.forward))


def _compare_attention(module: Any) -> None:
    """On a narrow layer that has the model's own options: a prompt, and more of it."""
    config, index = copy.deepcopy(module.config), module.layer_idx
    config.hidden_size, config.num_attention_heads, config.num_key_value_heads = _WIDTH, 4, 2
    config.head_dim, config.sliding_window, config._attn_implementation = _WIDTH, 64, "sdpa"
    if has_indexer := hasattr(module, "indexer"):
        if not counts_tokens(module.indexer):
            return
        config.indexer_n_heads, config.indexer_budget = 32, 2 * config.indexer_compress_ratio
    layer = stock_class(module)(config, index).float().eval()
    for parameter in layer.parameters():
        parameter.normal_(0.0, parameter.shape[-1] ** -0.5)
    turned = _WIDTH // 2 if class_name(module).startswith("Qwen") else _WIDTH
    sizes = [_WIDTH, turned, turned]
    pieces = torch.randn(2, 23, sum(sizes), dtype=torch.float32).split_with_sizes([20, 3], dim=1)

    def results(forward: Any, takes_reach: bool) -> Iterator[Tensor]:
        cache, keys = transformers.DynamicCache(config=config), 0
        for x, *rotation in (piece.split_with_sizes(sizes, 2) for piece in pieces):
            keys += x.shape[1]
            reach = Reach(counts=torch.arange(keys + 1).repeat(2, 1) if has_indexer else None)
            mask = reach.counts if has_indexer else reach.dense(2, x.shape[1], keys, x.device)
            yield forward(x, tuple(rotation), reach if takes_reach else mask, cache)[0]

    _assert_close(
        [*results(FusedAttention(layer, None).run, True)], [*results(layer.forward, False)]
    )


def _compare_norm(module: nn.Module, stand_in: type[StandIn]) -> None:
    """On a twin that has the module's options, and small fp32 weights of its own."""
    twin = copy.copy(module)
    random = partial(torch.randn, dtype=torch.float32)
    parameters = {name: nn.Parameter(random(_WIDTH)) for name in own_parameters(module)}
    modules = {
        name: nn.Linear(_WIDTH, _WIDTH).float() if name.endswith("_proj") else child
        for name, child in module.named_children()
    }
    set_members(twin, parameters, modules)
    inputs = [random(3, _WIDTH) for _ in range(2 if stand_in is FusedGatedNorm else 1)]
    _assert_close(stand_in(twin, None)(*inputs), type(twin).forward(twin, *inputs))
