"""Which of transformers' classes are this family's, and which delta-rule layers are not."""

from torch import nn

from ...ops.runtime.torch_private import own_modules
from ..patching.classes import class_name
from ..patching.stand_in import StandIn
from .mlp import FusedMlp
from .norms import FusedGatedNorm, FusedNorm, FusedPlainNorm

#: The start of each model's class names -> the name of its text config.
CONFIGS = {
    "Qwen3_5": "Qwen3_5TextConfig",
    "Qwen3_5Moe": "Qwen3_5MoeTextConfig",
    "Qwen3Next": "Qwen3NextConfig",
    "Qwen4Text": "Qwen4TextConfig",
    "Qwen4MoeText": "Qwen4MoeTextConfig",
    "Qwen4ExpText": "Qwen4ExpTextConfig",
    "LaraMini": "LaraMiniConfig",
    "OlmoHybrid": "OlmoHybridConfig",
}
#: Each gated delta layer -> the name of its config.
MIXERS = {f"{model}GatedDeltaNet": config for model, config in CONFIGS.items()}
_ATTENTIONS = frozenset(f"{model}Attention" for model in CONFIGS)
#: The other delta-rule layers -> why the operators cannot run them.
REFUSED = dict.fromkeys(
    ("KimiLinearDeltaAttention", "BailingHybridDeltaAttention", "Glm5NextTextLinearAttention"),
    "its state decays at a rate for each key channel, and the kernels take one for each head",
)
#: The layers that run on the gated norm's kernel.
NORM_STAND_INS: dict[str, type[StandIn]] = {
    model + kind: stand_in
    for model in CONFIGS
    for kind, stand_in in (
        ("RMSNorm", FusedNorm if model.startswith("Qwen") else FusedPlainNorm),
        ("RMSNormGated", FusedGatedNorm),
        ("MLP", FusedMlp),
    )
}


def has_own_matmuls(module: nn.Module) -> bool:
    return class_name(module).endswith(("Attention", "Experts", "TopKRouter"))


def is_attention(module: nn.Module) -> bool:
    return class_name(module) in _ATTENTIONS


def is_mixer(module: nn.Module) -> bool:
    return class_name(module) in MIXERS


def is_decoder(module: nn.Module) -> bool:
    """Whether this is a stack of layers, among which are gated delta layers."""
    layers = own_modules(module).get("layers")
    return (
        isinstance(layers, nn.ModuleList)
        and hasattr(module, "config")
        and any(map(is_mixer, layers.modules()))
    )
