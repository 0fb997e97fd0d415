"""Loads one rank's share of a checkpoint.

The model is built and parallelized on the meta device. So all that can be refused is refused before
the long read, and nothing is allocated but what the rank keeps.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from transformers.utils.logging import is_progress_bar_enabled

from ...models.checkpoints import config
from ...models.checkpoints.files import Files
from ...models.checkpoints.filling import Cut, fill, held_bytes
from ...models.checkpoints.weight import Weight
from ...models.linear.experts import is_packed, stacked_experts
from ...models.linear.packed import Format, PackedLinear, pack_linear
from ...models.plain_values import as_flag, check_choice
from ..replica import Replica
from .checkpoint import Checkpoint
from .expert_parallel import whole_experts
from .family import Family
from .install import install, refuse_saving
from .new_releases import check_split_layers
from .shares import mark_share
from .splits import SPLITS
from .tensor_parallel import Sharder


def load(
    files: Files,
    replica: Replica,
    dtype: torch.dtype | None,
    expert_parallel: bool,
    split: str,
    exchange: str,
) -> Any:
    check_choice("split", split, SPLITS)
    expert_parallel = as_flag("expert_parallel", expert_parallel)
    checkpoint = Checkpoint(files, dtype)
    class_name, family, model = checkpoint.class_name, checkpoint.family, checkpoint.model
    check_choice("exchange", exchange, family.exchanges)
    if expert_parallel and not stacked_experts(model):
        raise ValueError(f"expert_parallel is True, but {class_name} has no routed experts")
    # A mesh that does not fit is refused before any shard is downloaded.
    family.shard_weights(model, Sharder(replica, model, is_empty=True))
    check_split_layers(class_name, model, family, exchange)
    checkpoint.check_index()
    # No rank starts a download if another has failed by now.
    text = json.dumps(checkpoint.settings, sort_keys=True).encode()
    replica.require_same("from_pretrained", {"config.json (checksum)": zlib.crc32(text)})

    weights = checkpoint.weights()
    if replica.size > 1:
        replica.require_same("from_pretrained", {"the weights (checksum)": _checksum(weights)})
    _untie_if_different(model, weights)
    config.compute_buffers(model, replica.device)

    def format_of(name: str) -> Format | None:
        return weights[name].packed_format

    has_ep = expert_parallel and replica.cp.size() > 1
    for name, stacked in stacked_experts(model).items():
        own_format = partial(_within, name, format_of)
        if has_ep or is_packed(stacked, own_format):
            model.set_submodule(name, whole_experts(stacked, replica, has_ep, own_format))
    sharder = Sharder(replica, model, is_empty=True)
    install(
        model,
        family,
        replica,
        split,
        exchange,
        sharder=sharder,
        has_ep=has_ep,
        loaded_together=True,
    )
    cuts = sharder.cuts()
    pack_linears(model, family, cuts, format_of)
    if has_ep:
        refuse_saving(model, "this rank holds only its share of the experts")
    elif any(isinstance(module, PackedLinear) for module in model.modules()):
        refuse_saving(model, "transformers could not load these packed weights")

    with _progress(held_bytes(model)) as advance:
        fill(model, weights, cuts, replica.device, advance)
    model.eval().requires_grad_(False)
    family.patch(model)
    return model


def pack_linears(
    model: Any, family: Family, cuts: Mapping[str, Cut], format_of: Callable[[str], Format | None]
) -> None:
    for name in [name for name, _ in model.named_modules() if name.endswith(family.packed_linears)]:
        cut = cuts.get(f"{name}.weight")
        if format := format_of(f"{name}.weight"):
            dim = cut and cut.dim
            if pack_linear(model, name, format, splits=(dim == 0, dim == 1)) and cut:
                mark_share(model.get_submodule(name))


def _within(module: str, format_of: Callable[[str], Format | None], name: str) -> Format | None:
    return format_of(f"{module}.{name}")


def _checksum(weights: Mapping[str, Weight]) -> int:
    """Hosts may hold different checkpoints. Training or merging a matrix changes all its rows."""
    checksum = 0
    for name, weight in sorted(weights.items()):
        checksum = weight.checksum(zlib.crc32(f"{name} {weight.format}".encode(), checksum))
    return checksum


def _untie_if_different(model: Any, weights: Mapping[str, Weight]) -> None:
    """As in transformers, a head of its own in the checkpoint wins over the config."""
    for head, embedding in list(model.all_tied_weights_keys.items()):
        if (
            head in weights
            and embedding in weights
            and not weights[head].equals(weights[embedding])
        ):
            own = torch.nn.Parameter(torch.empty_like(model.get_parameter(head)))
            model.get_submodule(head.removesuffix(".weight")).weight = own
            del model.all_tied_weights_keys[head]
            for each in (model.config, model.config.get_text_config()):
                each.tie_word_embeddings = False


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    is_shown = dist.get_rank() == 0 and is_progress_bar_enabled()
    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    console = Console(stderr=True, quiet=not is_shown)
    with Progress(*columns, console=console, disable=not is_shown, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task("Loading weights", total=total))
