"""Turns a transformers model into one rank's part of a replica."""

from functools import partial
from typing import Any, NoReturn

from ...models.patching.wrappers import refuse_sharded
from ..replica import Replica
from .entry import Entry
from .family import Family, Parallelism, parallelism_of
from .forward import SplitDecoder
from .generation import share_generation
from .tensor_parallel import Sharder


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
) -> None:
    if parallelism_of(model) is not None:
        raise ValueError("the model is already parallelized")
    refuse_sharded(model)
    family.check(model)
    decoder = family.decoder(model)
    if has_tp := replica.tp.size() > 1:
        if getattr(model, "is_quantized", False):
            raise ValueError("TP cannot shard a quantized model: dequantize it, or use CP and DP")
        sharder = sharder or Sharder(replica, model)
        family.shard_weights(model, sharder)
        sharder.apply()
        refuse_saving(model, "this rank holds only its TP share of the weights")

    model._parallelism = Parallelism(
        family, replica, split, exchange, has_tp, has_ep, loaded_together
    )
    SplitDecoder(model, decoder).attach()
    for module in {model, model.model} - {decoder}:
        Entry(model, module).attach()
    share_generation(model)


def refuse_saving(model: Any, reason: str) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            module.save_pretrained = partial(_refuse, reason)


def _refuse(reason: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(f"{reason}: save before parallelize, or keep the original checkpoint")
