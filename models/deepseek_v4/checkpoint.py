"""Finds the MTP layer in a checkpoint in DeepSeek's layout."""

import re
from collections.abc import Collection, Sequence

from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.utils import CONFIG_NAME

from ..checkpoints.files import Files, read_json
from ..checkpoints.matching import Names, match_names, match_weights
from ..checkpoints.quantization import quantization_in
from ..checkpoints.shards import Shards
from ..checkpoints.weight import Weight

_PREFIX, _LAYER = "mtp.0.", "layers.0."
# DeepSeek's conversion script drops these copies of the target's embedding and output head.
_SHARED = re.compile(r"mtp\.0\.((emb|embed)\..*|head\.weight)")
_OUTSIDE_LAYER = re.compile(r"(enorm|hnorm|e_proj|h_proj|norm)\.weight|hc_head.*")
_DSPARK = re.compile(r"mtp\.0\.(main_proj|main_norm|markov_head|confidence_head)\..*")


def mtp_weights(draft: nn.Module, files: Files) -> dict[str, Weight]:
    config = files.find(CONFIG_NAME)
    quantization = quantization_in(read_json(config) if config else {})
    names = _MtpNames(get_checkpoint_conversion_mapping("deepseek_v4"))  # type: ignore[no-untyped-call]
    shards = Shards(files)
    if not shards.are_on_disk(_is_wanted) and (listed := shards.listed(_is_wanted)):
        _require_mtp(files, listed)
        match_names(draft, listed, names)
    stored = shards.tensors(_is_wanted)
    _require_mtp(files, stored)
    return match_weights(draft, stored, names, quantization.linears.block if quantization else None)


def _is_wanted(name: str) -> bool:
    return name.startswith(_PREFIX) and not _SHARED.fullmatch(name)


def _require_mtp(files: Files, stored: Collection[str]) -> None:
    if not stored:
        raise ValueError(
            f"{files.name} has no {_PREFIX}* weights; "
            "transformers drops them from a checkpoint that it saves"
        )
    if sign := next(filter(_DSPARK.fullmatch, stored), None):
        raise ValueError(
            f"{files.name} holds a DSpark drafter (it has {sign}), not an MTP layer: "
            "use a checkpoint with MTP, or generate without a draft"
        )


class _MtpNames(Names):
    """The layer and `hc_head` are named as the target's are, so transformers' rules apply."""

    def candidates(self, stored: str) -> Sequence[str]:
        name = stored.removeprefix(_PREFIX)
        return super().candidates(name if _OUTSIDE_LAYER.fullmatch(name) else _LAYER + name)

    def as_stored(self, name: str, stored: Collection[str]) -> str:
        return _PREFIX + super().as_stored(name, stored).removeprefix(_LAYER)
