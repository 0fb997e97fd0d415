"""What speculation does with each field of a GenerationConfig: follow it, or refuse it by name."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, WatermarkingConfig

from ..plain_values import as_count, as_flag, as_number, plain

_MAX_END_TOKENS = 2**20

#: These are read here and by the loop, or become transformers' own logits processors.
FOLLOWED = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "num_return_sequences"),
    *("eos_token_id", "pad_token_id", "prefill_chunk_size", "return_dict_in_generate"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "renormalize_logits", "remove_invalid_values"),
    *("repetition_penalty", "no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "watermarking_config"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id"),
)
#: These change nothing that `generate` returns for a prompt, unless with one that is refused.
INERT = (
    *("bos_token_id", "decoder_start_token_id", "transformers_version"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),
    *("use_cache", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "use_mtp", "speculation_type", "assistant_early_exit"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("assistant_lookbehind", "target_lookbehind"),
)
#: Any other field, also one that a later transformers adds, must be unset or have a value here.
_HARMLESS: dict[str, Collection[object]] = {
    "num_beams": (1,),
    "guidance_scale": (1,),
    "cache_implementation": ("dynamic", "static"),
    **dict.fromkeys(("penalty_alpha", "token_healing", "is_assistant"), (0,)),
}


def settings_for(model: Any, prompts: Tensor, arguments: Mapping[str, Any]) -> Any:
    """The config that `generate` would run with, in which `max_new_tokens` is always set."""
    fields = [name for name in vars(GenerationConfig()) if name[0] != "_"]  # type: ignore[no-untyped-call]
    if unknown := [name for name in arguments if name not in fields]:
        raise TypeError(f"generate_speculative takes no argument {unknown[0]}")
    given = {name: plain(value) for name, value in arguments.items()}
    if "do_sample" in given:
        given["do_sample"] = as_flag("do_sample", given["do_sample"])
    # transformers would reject, or warn of, some forms of these that are fine here.
    own = ("max_new_tokens", "eos_token_id", "pad_token_id", "temperature", "top_k", "top_p")
    config, _ = model._prepare_generation_config(
        None, **{name: value for name, value in given.items() if name not in own}
    )
    vars(config).update({name: given[name] for name in own if name in given})
    config.do_sample = as_flag("do_sample", config.do_sample)
    config.return_dict_in_generate = as_flag(
        "return_dict_in_generate", config.return_dict_in_generate
    )
    _refuse_others(config, fields)
    _check_sampling(config, given)
    max_length = given.get("max_length", model.generation_config.max_length)
    _set_lengths(config, prompts.shape[1], max_length)
    _set_special_tokens(config)
    model._prepare_special_tokens(config, device=prompts.device)
    return config


def _refuse_others(config: Any, fields: Collection[str]) -> None:
    refused = [
        name
        for name in fields
        if name not in (*FOLLOWED, *INERT, *config.extra_output_flags)
        and getattr(config, name) not in (None, *_HARMLESS.get(name, ()))
    ]
    if config.return_dict_in_generate:
        refused += [name for name in config.extra_output_flags if getattr(config, name)]
    # SynthID keeps a state from token to token, which a rejected draft would spoil.
    if not isinstance(config.watermarking_config, WatermarkingConfig | None):
        refused.append("watermarking_config")
    for name in refused:
        raise ValueError(
            f"generate_speculative cannot follow {name}={getattr(config, name)!r:.80}: use "
            f"generate, or pass {name}=None if it comes from the model's generation_config"
        )


def _check_sampling(config: Any, given: Mapping[str, Any]) -> None:
    if config.do_sample:
        # Beyond these, the scores would leave the range of fp32.
        config.temperature = as_number("temperature", config.temperature, 1e-30, 1e30)
        config.top_k = as_count("top_k", config.top_k, minimum=0)
        config.top_p = as_number("top_p", config.top_p, 0, 1)
    elif (given.get("temperature", 1), given.get("top_k", 0), given.get("top_p", 1)) != (1, 0, 1):
        raise ValueError("temperature, top_k and top_p have no effect without do_sample=True")


def _set_lengths(config: Any, prompt_length: int, max_length: object) -> None:
    if config.max_new_tokens is None:
        if max_length is None:
            raise TypeError("max_new_tokens is required, as the generation_config sets no limit")
        total = as_count("max_length", max_length, minimum=prompt_length + 1)
        config.max_new_tokens = total - prompt_length
    # No answer is that long, and lengths are compared in 64 bits.
    config.max_new_tokens = min(as_count("max_new_tokens", config.max_new_tokens), 2**62)
    config.max_length = prompt_length + config.max_new_tokens
    if config.min_new_tokens is not None:
        config.min_length = prompt_length + as_count("min_new_tokens", config.min_new_tokens, 0)
    for name in ("prefill_chunk_size", "num_return_sequences"):
        if getattr(config, name) is not None:
            setattr(config, name, as_count(name, getattr(config, name)))


def _set_special_tokens(config: Any) -> None:
    config.eos_token_id = _tokens("eos_token_id", config.eos_token_id) or None
    if len(pads := _tokens("pad_token_id", config.pad_token_id)) > 1:
        raise ValueError(f"pad_token_id holds {len(pads)} tokens, expected one")
    config.pad_token_id = pads[0] if pads else None


def _tokens(name: str, value: object) -> list[int]:
    """None, one, or several in any container."""
    if not isinstance(value := plain(value), Collection):
        value = () if value is None else (value,)
    if len(value) > _MAX_END_TOKENS:
        raise ValueError(f"{name} holds {len(value)} tokens, expected at most {_MAX_END_TOKENS}")
    return [as_count(name, token, -(2**63), 2**63 - 1) for token in value]
