"""Putting the stand-ins into a DeepSeek-V4 model."""

import copy
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from ..linear import reroute_linears
from ..matmuls import Fp32Matmuls
from ..patching.modules import is_stock
from ..patching.stand_in import StandIn
from ..tiny import shrink, small_session
from ..versions import check_on_untested_release
from . import TINY_SETTINGS, is_decoder
from .connections import FusedHead
from .experts import LoopedExperts
from .layers import FusedLayer, SparseAttention, SparseDecoder

_STAND_INS = {
    "DeepseekV4Model": SparseDecoder,
    "DeepseekV4DecoderLayer": FusedLayer,
    "DeepseekV4Attention": SparseAttention,
}
_CPU_STAND_INS: dict[str, type[StandIn]] = {
    "DeepseekV4HyperHead": FusedHead,
    "DeepseekV4Experts": LoopedExperts,
    "DeepseekV4TopKRouter": Fp32Matmuls,
    "DeepseekV4HashRouter": Fp32Matmuls,
    "DeepseekV4GroupedLinear": Fp32Matmuls,
}


def fuse(model: nn.Module) -> None:
    decoders: list[Any] = [module for module in model.modules() if is_decoder(module)]
    for decoder in decoders:
        check_on_untested_release("DeepSeek-V4 attention", partial(_compare, decoder.config))
    kept = _install(model)
    if kept:
        names = ", ".join(kept)
        message = f"prefillkit left attention unfused, for another library's forward on: {names}"
        warnings.warn(message, stacklevel=3)


def _install(model: nn.Module) -> list[str]:
    """Returns the names of the modules that keep another library's forward."""
    kept = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind in _STAND_INS:
            _STAND_INS[kind].install(module)
            kept += [] if is_stock(module) else [name or kind]
        elif kind in _CPU_STAND_INS and all(weight.is_cpu for weight in module.parameters()):
            _CPU_STAND_INS[kind].install(module)
    reroute_linears(model)
    return kept


def _compare(config: Any) -> None:
    stock = shrink("DeepseekV4ForCausalLM", config, TINY_SETTINGS)
    patched = copy.deepcopy(stock)
    _install(patched)
    ids = torch.randint(stock.config.vocab_size, (2, 39))
    results = small_session(patched, ids), small_session(stock, ids)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
