"""Putting the stand-ins into a DeepSeek-V4 model."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from ..linear.dense import reroute_linears
from ..linear.matmuls import Fp32Matmuls
from ..patching.classes import class_name
from ..patching.fallbacks import Fallbacks
from ..patching.outer import install_around, tell_of_foreign
from ..patching.stand_in import StandIn
from ..tiny import shrink, small_session
from ..versions import check_on_untested_release
from . import TINY_SETTINGS, is_decoder
from .connections import FusedHead
from .decoder import SparseDecoder
from .experts import LoopedExperts
from .layers import FusedLayer, SparseAttention

_STAND_INS: dict[str, type[StandIn]] = {
    "DeepseekV4Model": SparseDecoder,
    "DeepseekV4DecoderLayer": FusedLayer,
    "DeepseekV4Attention": SparseAttention,
}
#: Their loss to another library is not worth a warning.
_LESSER_STAND_INS: dict[str, type[StandIn]] = {"DeepseekV4HyperHead": FusedHead}
_CPU_STAND_INS: dict[str, type[StandIn]] = {
    "DeepseekV4Experts": LoopedExperts,
    "DeepseekV4TopKRouter": Fp32Matmuls,
    "DeepseekV4HashRouter": Fp32Matmuls,
    "DeepseekV4GroupedLinear": Fp32Matmuls,
}


def fuse(model: nn.Module, strict: bool = False) -> None:
    decoders: list[Any] = [module for module in model.modules() if is_decoder(module)]
    for decoder in decoders:
        check_on_untested_release("DeepSeek-V4 attention", partial(_compare, decoder.config))
    _install(model, Fallbacks(strict))


def _install(model: nn.Module, fallbacks: Fallbacks) -> None:
    tell_of_foreign(model, lambda module: class_name(module) in _STAND_INS, fallbacks)
    for module in model.modules():
        if (kind := class_name(module)) in _STAND_INS:
            _STAND_INS[kind].install(module, fallbacks)
        elif kind in _LESSER_STAND_INS:
            _LESSER_STAND_INS[kind].install(module, fallbacks)
        elif kind in _CPU_STAND_INS and all(weight.is_cpu for weight in module.parameters()):
            _CPU_STAND_INS[kind].install(module)
    install_around(model, is_decoder)
    reroute_linears(model)


def _compare(config: Any) -> None:
    stock = shrink("DeepseekV4ForCausalLM", config, TINY_SETTINGS)
    patched = copy.deepcopy(stock)
    _install(patched, Fallbacks())
    ids = torch.randint(stock.config.vocab_size, (2, 39))
    results = small_session(patched, ids), small_session(stock, ids)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
