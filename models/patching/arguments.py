"""The declared list of what becomes of each argument of a forward that we replace."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

#: What every decoder of transformers takes, besides its cache.
DECODER_KEYWORDS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"),
    *("output_hidden_states", "tie_last_hidden_states", "output_router_logits"),
    # Some of their values send the call to the stock code.
    *("output_attentions", "is_causal"),
)
#: These are for the loss and the output head, or nothing reads them.
INERT_IN_DECODERS = (
    *("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep"),
    *("token_type_ids", "cache_position"),
)


@dataclass(frozen=True)
class Arguments:
    """A name in none of these lists is unknown. It goes to the stock code, and is never dropped."""

    #: Our code does with these what the stock code does.
    honoured: Collection[str]
    #: These are passed along to every module, and have no effect in the one that we replace.
    inert: Collection[str] = ()
    #: Neither our code nor the stock code may be given these, each for its reason.
    refused: Mapping[str, str] = field(default_factory=dict)

    def for_stock(self, given: Mapping[str, object]) -> list[str]:
        """The names that only the stock code can take. A None counts as not given."""
        names = [name for name, value in given.items() if value is not None]
        for name in names:
            if name in self.refused:
                raise ValueError(f"{name} is not supported: {self.refused[name]}")
        return [name for name in names if name not in self.honoured and name not in self.inert]
