"""Every keyword that a decoder and its layers may be given. Any other goes to the stock code.

transformers hands each layer all the keywords of the model's call.
"""

from collections.abc import Mapping

from .call import CACHE_NAMES

#: Carries `logits_to_keep` down to a decoder, which may then return only those last rows.
KEPT_ROWS = "prefillkit_kept_rows"
#: Our code does with these what the stock code does, or runs that for some of their values.
HONOURED = (
    *("input_ids", "inputs_embeds", "hidden_states", "ple_input_ids"),
    *(*CACHE_NAMES, "cache_params", "use_cache", "attention_mask", "position_ids", "is_causal"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("return_dict", "tie_last_hidden_states"),
)
#: These are for the loss, the output head or `generate`. No layer reads them.
INERT = (
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
    *("token_type_ids", "mm_token_type_ids", "cache_position"),
    *("tokenizer", "assistant_tokenizer", KEPT_ROWS),
)
_KNOWN = frozenset((*HONOURED, *INERT))


def unknown_arguments(given: Mapping[str, object]) -> str:
    """Their names. A None counts as not given."""
    return ", ".join(name for name in given if name not in _KNOWN and given[name] is not None)
