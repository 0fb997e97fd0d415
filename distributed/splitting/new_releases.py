"""Tries the split layers on a tiny model, if transformers is newer than the tested releases."""

import copy
import warnings
from typing import Any

import torch

from ...models.tiny import shrink, small_session
from ...models.versions import check_on_untested_release
from ..replica import Replica, lone_group
from .family import Family
from .install import install


def check_split_layers(class_name: str, model: Any, family: Family, exchange: str) -> None:
    def compare() -> None:
        stock = shrink(class_name, model.config, family.tiny_settings)
        split = copy.deepcopy(stock)
        # Zigzag gives one rank two pieces, so every hand-over between pieces runs.
        install(split, family, Replica(lone_group(), lone_group(), "cpu"), "zigzag", exchange)
        ids = torch.randint(stock.config.vocab_size, (2, 39))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* is not split over CP ranks")
            results = small_session(split, ids), small_session(stock, ids)
            torch.testing.assert_close(*results, rtol=0, atol=1e-4)

    check_on_untested_release("split prefill", compare)
