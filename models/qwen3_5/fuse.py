"""Putting the stand-ins into a model, and the one hook that its decoder needs."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from ..linear import reroute_linears
from ..matmuls import Fp32Matmuls
from ..patching.modules import is_stock
from ..patching.stand_in import lost_stand_in, restore_stand_in
from .classes import DECODER_HOOK, NORM_STAND_INS, has_own_matmuls, is_decoder, is_mixer
from .linear_attention import FusedForward
from .packed_batches import complete_packing, is_marked, warn_of_unmarked_packing
from .self_check import check_mixers, check_norms


def fuse(model: nn.Module) -> None:
    check_mixers(model)
    check_norms(model)
    kept = []
    for name, module in model.named_modules():
        if is_mixer(module):
            FusedForward.install(module)
            if not is_stock(module):
                kept.append(name or type(module).__name__)
        elif stand_in := NORM_STAND_INS.get(type(module).__name__):
            stand_in.install(module)
        elif has_own_matmuls(module):
            if all(parameter.is_cpu for parameter in module.parameters()):
                Fp32Matmuls.install(module)
        elif is_decoder(module) and DECODER_HOOK not in vars(module):
            hook = module.register_forward_pre_hook(before_decoder, with_kwargs=True)
            vars(module)[DECODER_HOOK] = hook
    reroute_linears(model, with_gradients=True)
    if kept:
        message = f"prefillkit left unfused what has another library's forward: {', '.join(kept)}"
        warnings.warn(message, stacklevel=3)


def before_decoder(
    decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Pickled models name this function."""
    if not torch.compiler.is_compiling():
        _recover_from_kernelize(decoder)
    if not is_marked(kwargs):
        if decoder.training and not torch.compiler.is_compiling():
            warn_of_unmarked_packing(kwargs)
        return None
    names = list(inspect.signature(type(decoder).forward).parameters)[1:] if args else []
    return (), complete_packing(
        decoder.config, dict(**dict(zip(names, args, strict=False)), **kwargs)
    )


def _recover_from_kernelize(decoder: Any) -> None:
    # It treats all gated delta layers alike, so the first one tells.
    sample = next((each for each in decoder.layers if any(map(is_mixer, each.modules()))), decoder)
    if any(map(lost_stand_in, sample.modules())):
        for module in decoder.modules():
            restore_stand_in(module)
