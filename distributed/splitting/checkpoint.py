"""A checkpoint as `from_pretrained` and `doctor` both read it, so that they refuse the same."""

import re
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import CONFIG_NAME

from ...models.checkpoints import config
from ...models.checkpoints.files import Files
from ...models.checkpoints.matching import Names, match_names, match_weights
from ...models.checkpoints.quantization import quantization_in
from ...models.checkpoints.shards import Shards
from ...models.checkpoints.weight import Weight
from .supported import class_for, family_of


class Checkpoint:
    """`model` is the stock model on the meta device. Only `weights` downloads a shard."""

    def __init__(self, files: Files, dtype: torch.dtype | None) -> None:
        if dtype is not None:
            config.check_dtype("dtype", dtype)
        self.settings = config.read_settings(files)
        self.class_name = class_for(self.settings)
        self.quantization = quantization_in(self.settings)
        self.family = family_of(self.class_name)
        self._config = config.model_config(self.class_name, self.settings)
        generation_config = config.read_generation_config(files, self.settings)
        self._shards = Shards(files)
        self._dtype = dtype or self._own_dtype()

        self.model = model = self.empty_model()
        model.name_or_path = model.config.name_or_path = files.name
        model.generation_config = generation_config
        self.family.check(model)
        self._names = Names(get_model_conversion_mapping(model, add_legacy=False))
        # Those are the drafter, and the vision tower if the model is for text.
        self._skipped = re.compile("|".join(model._keys_to_ignore_on_load_unexpected))

    def empty_model(self) -> Any:
        return config.empty_model(self.class_name, self._config, self._dtype)

    def check_index(self) -> None:
        """Once the shards are on disk, their headers count instead."""
        listed = self._shards.listed(self._is_wanted)
        if listed is not None and not self._shards.are_on_disk(self._is_wanted):
            match_names(self.model, listed, self._names)

    def check_without_download(self) -> str:
        """Returns what could be checked."""
        if self._shards.are_on_disk(self._is_wanted):
            self.weights()
            return "the config, and every tensor's name, shape and dtype"
        if self._shards.listed(self._is_wanted) is not None:
            self.check_index()
            return "the config, and every tensor's name in the index"
        return "the config alone" + ("" if self._shards.exist() else "; it has no safetensors file")

    def weights(self) -> dict[str, Weight]:
        block = self.quantization.linears.block if self.quantization else None
        return match_weights(self.model, self._shards.tensors(self._is_wanted), self._names, block)

    def _is_wanted(self, name: str) -> bool:
        return not self._skipped.search(name)

    def _own_dtype(self) -> torch.dtype:
        dtype: torch.dtype | None = self._config.dtype or self._config.get_text_config().dtype
        if dtype is not None:
            config.check_dtype(f"{CONFIG_NAME}'s dtype", dtype)
        elif dtype := self._shards.embedding_dtype():
            config.check_dtype("the stored embedding's dtype", dtype)
        return dtype or (torch.bfloat16 if self.quantization else torch.float32)
