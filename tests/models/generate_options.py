"""A value for each of `generate`'s options."""

import inspect
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList


def tokenizer(size=96):
    letters = ["<pad>", *string.ascii_letters, *(f"x{n}" for n in range(size - 53))]
    core = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = dict.fromkeys(("pad_token", "eos_token", "bos_token"), "<pad>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


class Streamer:
    put = end = staticmethod(lambda *_: None)


def fast_options(model, *, rolls_back=True):
    """Calls that between them use every option that a model can run on its own."""
    words = tokenizer(model.config.get_text_config().vocab_size)
    sampling = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9}
    sampling |= {"epsilon_cutoff": 1e-4, "eta_cutoff": 1e-4, "top_h": 0.9}
    yield {"do_sample": True, "num_return_sequences": 2, **sampling}
    yield {"stop_strings": ["ab"], "tokenizer": words, "max_time": 99.0, "streamer": Streamer()}
    yield {"num_beams": 2, "length_penalty": 2.0, "early_stopping": True, "synced_gpus": False}
    yield {"max_new_tokens": None, "max_length": 15, "min_length": 14, "use_cache": False}
    yield {"cache_implementation": "static", "prefill_chunk_size": 5, "disable_compile": True}
    yield {"token_healing": True, "tokenizer": words, "output_attentions": False}
    yield {"cache_implementation": "dynamic", "min_new_tokens": 1, "eos_token_id": 3}
    yield {"guidance_scale": 1.5, "negative_prompt_ids": torch.ones(2, 3).long()} | {
        "negative_prompt_attention_mask": torch.ones(2, 3).long()
    }
    yield {
        **dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), True),
        **dict.fromkeys(("output_hidden_states", "renormalize_logits"), True),
        **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1.2),
        **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 3),
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "eos_token_id"), 2),
        **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), (5,)),
        **{"bad_words_ids": [[7]], "sequence_bias": [[[8], 1.0]], "remove_invalid_values": True},
        **{"exponential_decay_length_penalty": (1, 1.1), "pad_token_id": 0, "bos_token_id": 1},
        "watermarking_config": transformers.WatermarkingConfig(),
        "logits_processor": LogitsProcessorList(),
        "stopping_criteria": StoppingCriteriaList(),
        "prefix_allowed_tokens_fn": lambda *_: list(range(1, 50)),
    }
    yield {"generation_config": GenerationConfig(max_new_tokens=2)}
    yield {"custom_generate": type(model)._sample, "trust_remote_code": False}
    if rolls_back:
        yield {"prompt_lookup_num_tokens": 2, "max_matching_ngram_size": 1}
        yield {"cache_implementation": "static", "max_cache_len": 32}
        yield {"assistant_model": model, "num_assistant_tokens": 2} | {
            **{"num_assistant_tokens_schedule": "heuristic", "assistant_confidence_threshold": 0.1},
            **{"assistant_lookbehind": 2, "target_lookbehind": 2},
        }


def all_options():
    fields = {name for name in vars(GenerationConfig()) if not name.startswith("_")}
    named = inspect.signature(transformers.GenerationMixin.generate).parameters
    return (fields | set(named)) - {"self", "inputs", "kwargs", "transformers_version"}
