"""What both features ask of the model and the tokens that they are given."""

from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin

from ..patching.chunks import has_layers_in_place
from ..patching.decoder import DecoderStandIn
from ..patching.stand_in import stand_in_of
from ..patching.wrappers import is_in_layers
from ..rope import depends_on_length


def language_model(model: Any) -> Any:
    """The transformers model, inside whatever PEFT, DDP or the compiler has put around it."""
    modules: Any = model.modules() if isinstance(model, nn.Module) else ()
    found: Any = next((each for each in modules if isinstance(each, GenerationMixin)), None)
    if found is None:
        raise TypeError(f"model is {type(model).__name__}, expected a model that generates text")
    if not isinstance(stand_in_of(found.get_decoder()), DecoderStandIn):
        raise ValueError("the model is not patched: call prefillkit.patch(model) first")
    return found


def why_not_shared(model: Any) -> str | None:
    """What makes a text's states depend on more than the text."""
    decoder = language_model(model).get_decoder()
    if depends_on_length(decoder):
        return "a rope whose frequencies depend on the length"
    if not all(getattr(each, "is_causal", True) for each in (decoder.config, *decoder.modules())):
        return "is_causal=False"
    if not has_layers_in_place(decoder):
        return "a layer whose layer_idx is not its place"
    adapters = (c for m in model.modules() for c in getattr(m, "peft_config", {}).values())
    if not all(map(is_in_layers, adapters)):
        return "an adapter that does not treat each token alone"
    return None


def no_rows(tokens: Tensor) -> Tensor:
    """As `logits_to_keep`, where 0 would mean all."""
    return tokens.new_zeros(0).long()
