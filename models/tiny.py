"""A model in small, on which our layers are compared with those of an untested transformers."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import DynamicCache

from .caches import CACHE_KEYWORD

_SIZES = {"vocab_size": 16, "hidden_size": 32}
_NO_SPECIAL_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def shrink(class_name: str, config: Any, tiny_settings: Mapping[str, Any]) -> Any:
    """The config's text decoder in small, with all its other settings, even those unknown here."""
    cls = getattr(transformers, class_name.replace("ForConditionalGeneration", "ForCausalLM"))
    settings = config.get_text_config().to_dict()
    sizes = {name: value for name, value in tiny_settings.items() if name in settings}
    settings |= _SIZES | sizes | _NO_SPECIAL_TOKENS | {"return_dict": True}
    for name in ("quantization_config", "output_attentions", "is_causal"):
        settings.pop(name, None)
    tiny = cls(cls.config_class(**settings)).float().eval().requires_grad_(False)
    for name, weight in tiny.named_parameters():
        # Weights that start as zeros or ones would hide a change, as would a fast decay.
        weight.normal_(-3 if name.endswith("A_log") else weight.mean().item(), 0.1)
    return tiny


def small_session(model: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    """The logits of a padded prefill, of one on its cache and of a decode step, and tokens."""
    cache, mask = DynamicCache(config=model.config), torch.ones_like(ids)
    mask[0, :5] = 0
    logits = [
        model(ids[:, start:end], mask[:, :end], **{CACHE_KEYWORD: cache}).logits * valid
        for start, end in ((0, 21), (21, 38), (38, 39))
        for valid in [mask[:, start:end, None]]
    ]
    return [*logits, model.generate(ids, attention_mask=mask, max_new_tokens=2)]
