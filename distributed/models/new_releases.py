"""Tries the split layers on a tiny model, if transformers is newer than the tested releases."""

import copy
import warnings
from typing import Any

import torch
import transformers
from transformers import DynamicCache

from ...models.caches import CACHE_KEYWORD
from ...models.versions import check_on_untested_release
from ..replica import Replica, lone_group
from .family import Family
from .install import install

_SIZES = {"vocab_size": 16, "hidden_size": 32}
_NO_SPECIAL_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def check_split_layers(class_name: str, model: Any, family: Family, exchange: str) -> None:
    def compare() -> None:
        stock = tiny_model(class_name, model, family)
        split = copy.deepcopy(stock)
        # Zigzag gives one rank two pieces, so every hand-over between pieces runs.
        install(split, family, Replica(lone_group(), lone_group(), "cpu"), "zigzag", exchange)
        ids = torch.randint(stock.config.vocab_size, (2, 39))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".* is not split over CP ranks")
            torch.testing.assert_close(_serve(split, ids), _serve(stock, ids), rtol=0, atol=1e-4)

    check_on_untested_release("split prefill", compare)


def tiny_model(class_name: str, model: Any, family: Family) -> Any:
    """The model's text decoder in small, with all its other settings, even those unknown here."""
    cls = getattr(transformers, class_name.replace("ForConditionalGeneration", "ForCausalLM"))
    settings = model.config.get_text_config().to_dict()
    sizes = {name: value for name, value in family.tiny_settings.items() if name in settings}
    settings |= _SIZES | sizes | _NO_SPECIAL_TOKENS | {"return_dict": True}
    for name in ("quantization_config", "output_attentions", "is_causal"):
        settings.pop(name, None)
    tiny = cls(cls.config_class(**settings)).float().eval().requires_grad_(False)
    for name, weight in tiny.named_parameters():
        # Weights that start as zeros or ones would hide a change, as would a fast decay.
        weight.normal_(-3 if name.endswith("A_log") else weight.mean().item(), 0.1)
    return tiny


def _serve(model: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    """The logits of a padded prefill, of one on its cache and of a decode step, and tokens."""
    cache, mask = DynamicCache(config=model.config), torch.ones_like(ids)
    mask[0, :5] = 0
    logits = [
        model(ids[:, start:end], mask[:, :end], **{CACHE_KEYWORD: cache}).logits * valid
        for start, end in ((0, 21), (21, 38), (38, 39))
        for valid in [mask[:, start:end, None]]
    ]
    return [*logits, model.generate(ids, attention_mask=mask, max_new_tokens=2)]
