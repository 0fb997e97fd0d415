"""Turns a transformers model into one rank's part of a replica."""

from functools import partial
from typing import Any, NoReturn

from torch.distributed.fsdp import FSDPModule

from ...models.linear.int8 import Int8Weight
from ...models.patching.stand_in import forward_attribute
from ...models.patching.wrappers import refuse_sharded
from ..replica import Replica
from .entry import Entry
from .family import Family, Parallelism, parallelism_of
from .forward import SplitDecoder
from .generation import share_generation
from .tensor_parallel import Sharder
from .training.averaging import refuse_flat_parameters


def install(
    model: Any,
    family: Family,
    replica: Replica,
    split: str,
    exchange: str,
    *,
    sharder: Sharder | None = None,
    has_ep: bool = False,
    loaded_together: bool = False,
    trains: bool = False,
) -> None:
    if any(map(parallelism_of, model.modules())) or _is_entry(family.decoder(model)):
        raise ValueError("the model is already parallelized")
    if trains:
        _check_training(model, family, replica)
    else:
        refuse_sharded(model)
    family.check(model)
    decoder = family.decoder(model)
    if has_tp := replica.tp.size() > 1:
        if getattr(model, "is_quantized", False) and not _is_int8(model):
            raise ValueError("TP cannot shard a quantized model: dequantize it, or use CP and DP")
        sharder = sharder or Sharder(replica, model)
        family.shard_weights(model, sharder)
        sharder.apply()
        refuse_saving(model, "this rank holds only its TP share of the weights")

    model._parallelism = Parallelism(
        family, replica, split, exchange, has_tp, has_ep, loaded_together, trains
    )
    SplitDecoder(model, decoder).attach()
    for module in {model, model.base_model} - {decoder}:
        Entry(model, module).attach()
    if model.can_generate():
        share_generation(model)


def _is_int8(model: Any) -> bool:
    return any(isinstance(module, Int8Weight) for module in model.modules())


def _is_entry(module: Any) -> bool:
    return isinstance(vars(module).get(forward_attribute(module)), Entry)


def _check_training(model: Any, family: Family, replica: Replica) -> None:
    if family.cannot_train:
        raise ValueError(f"train is True, but {family.cannot_train}")
    if (size := replica.tp.size()) > 1:
        raise ValueError(f"train is True, but the mesh has TP {size}: give those ranks to CP or DP")
    refuse_flat_parameters(model)
    if not any(isinstance(module, FSDPModule) for module in model.modules()):
        refuse_sharded(model)


def refuse_saving(model: Any, reason: str) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = partial(_refuse, reason)


def _refuse(reason: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(f"{reason}: save before parallelize, or keep the original checkpoint")
