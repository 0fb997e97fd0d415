"""Which models support context parallelism, and the call that turns it on."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ...models import deepseek_v4
from ...models.patching.stand_in import stand_in_of
from ...models.patching.wrappers import inside_peft
from ...models.plain_values import as_flag, check_choice
from ...models.versions import OLDEST, check_transformers_version
from ..mesh import DIMENSIONS
from ..replica import Replica
from .splits import SPLITS

if TYPE_CHECKING:
    from .family import Family

# The start of transformers' class names -> the package whose FAMILY adapts them.
_MODELS = {
    "DeepseekV4": "deepseek_v4",
    **dict.fromkeys(("Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "OlmoHybrid", "LaraMini"), "qwen3_5"),
}
_MULTIMODAL = ("Qwen3_5", "Qwen3_5Moe")
# Each class's name -> that start.
_FAMILIES = {
    **{model + end: model for model in _MODELS for end in ("ForCausalLM", "Model")},
    **{m + end: m for m in _MULTIMODAL for end in ("ForConditionalGeneration", "TextModel")},
}
# `patch` takes these too.
_REFUSED = {
    "Qwen4": "its indexer pools blocks of keys across the cuts, which ranks do not exchange",
}
# A config's model_type -> the class that is loaded for it.
_CLASSES = {
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
_OLDEST_TRANSFORMERS = {"deepseek_v4": deepseek_v4.OLDEST_TRANSFORMERS, "qwen3_5": OLDEST}

_Model = TypeVar("_Model", bound=nn.Module)
_Trainer = TypeVar("_Trainer")


def supported_models() -> list[str]:
    """The names of the transformers classes that `parallelize` accepts."""
    return sorted(_FAMILIES)


def parallelize(
    model: _Model,
    mesh: DeviceMesh,
    *,
    split: str = "auto",
    exchange: str = "boundary",
    train: bool = False,
) -> _Model:
    """Split a model's prefills over the mesh's CP ranks, and its weights over the TP ranks.

    The model is changed in place and returned. Ranks with the same DP rank must hold the same
    weights and make the same calls; each then gets what the stock model returns.

    Args:
        model: one of `supported_models()`, or a PeftModel around one.
        mesh: from `init_mesh`.
        split: "contiguous" or "zigzag", as in `plan_prefill`. "auto" chooses for each prompt.
        exchange: "boundary" sends only what later rows and the cache need. "hidden" sends every
            layer's attention input, and is for DeepSeek-V4 only.
        train: patch the model and give it a backward pass, after which each rank has one
            process's gradients. Otherwise it is frozen for inference.
    """
    inner = inside_peft(model)
    name = _supported_class(inner)
    replica = replica_of(mesh)
    check_choice("split", split, SPLITS)
    train = as_flag("train", train)

    family = family_of(name)
    from .install import install
    from .new_releases import check_split_layers

    check_choice("exchange", exchange, family.exchanges)
    check_split_layers(f"{_FAMILIES[name]}ForCausalLM", inner, family, exchange)
    install(inner, family, replica, split, exchange, trains=train)
    if not train:
        model.eval().requires_grad_(False)
    elif stand_in_of(family.decoder(inner)) is None:
        family.patch(inner)
    return model


def prepare_trainer(trainer: _Trainer) -> _Trainer:
    """Make a Trainer of transformers or TRL give the CP ranks of a replica the same batches.

    Its model must have been through `parallelize(model, mesh, train=True)`. The trainer is changed
    in place and returned.
    """
    from .training.trainer import follow_mesh

    follow_mesh(trainer)
    return trainer


def replica_of(mesh: object) -> Replica:
    if not isinstance(mesh, DeviceMesh) or mesh.mesh_dim_names != DIMENSIONS:
        raise TypeError(f"mesh is {mesh!r}, expected init_mesh's DeviceMesh of {DIMENSIONS}")
    return Replica(mesh.get_group("cp"), mesh.get_group("tp"), mesh.device_type)


def family_of(class_name: str) -> "Family":
    package = _MODELS[_FAMILIES[class_name]]
    check_transformers_version(_OLDEST_TRANSFORMERS[package])
    family: Family = import_module(f".{package}", __package__).FAMILY
    return family


def class_for(settings: Mapping[str, Any]) -> str:
    """The name of the class that a config.json describes."""
    check_choice("config.json's model_type", settings.get("model_type"), _CLASSES)
    name = _CLASSES[settings["model_type"]]
    for_text = name.replace("ForConditionalGeneration", "ForCausalLM")
    return for_text if settings.get("architectures") == [for_text] else name


def _supported_class(model: object) -> str:
    for cls in type(model).__mro__:
        # A checkpoint's own code may reuse the name for a different implementation.
        if cls.__name__ in _FAMILIES and cls.__module__.startswith("transformers.models."):
            return cls.__name__
    name = type(model).__name__
    reason = next((f", as {why}" for start, why in _REFUSED.items() if name.startswith(start)), "")
    raise TypeError(
        f"{name} does not support context parallelism{reason}; "
        f"these classes of transformers do: {', '.join(supported_models())}"
    )
