"""Putting the stand-ins into a model."""

from torch import nn

from ..linear.dense import reroute_linears
from ..linear.matmuls import Fp32Matmuls
from ..linear.stacked import FusedExperts
from ..patching.classes import class_name
from ..patching.fallbacks import Fallbacks
from ..patching.outer import install_around, tell_of_foreign
from ..patching.pickles import moved_names
from .classes import NORM_STAND_INS, has_own_matmuls, is_attention, is_decoder, is_mixer
from .decoder import FusedDecoder
from .full_attention import FusedAttention
from .linear_attention import FusedForward
from .ngrams import BranchingNgrams, is_ngrams
from .self_check import check_attention, check_mixers, check_norms

__getattr__ = moved_names(__name__)


def fuse(model: nn.Module, strict: bool = False) -> None:
    check_mixers(model)
    check_norms(model)
    check_attention(model)
    fallbacks = Fallbacks(strict)
    tell_of_foreign(model, lambda module: is_mixer(module) or is_decoder(module), fallbacks)
    for module in model.modules():
        if is_mixer(module):
            FusedForward.install(module, fallbacks)
        elif is_attention(module):
            FusedAttention.install(module, fallbacks)
        elif stand_in := NORM_STAND_INS.get(class_name(module)):
            stand_in.install(module, fallbacks)
        elif is_ngrams(module):
            BranchingNgrams.install(module)
        elif has_own_matmuls(module):
            if all(parameter.is_cpu for parameter in module.parameters()):
                is_experts = class_name(module).endswith("Experts")
                (FusedExperts if is_experts else Fp32Matmuls).install(module)
        elif is_decoder(module):
            FusedDecoder.install(module, fallbacks)
    install_around(model, is_decoder)
    reroute_linears(model)
