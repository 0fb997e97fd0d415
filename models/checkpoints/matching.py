"""Which stored tensor is which of the model's weights.

Routed experts may be stored stacked or one by one. Here they are always listed one by one, under
the names that `WholeExperts` gives them.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming

from ..linear.experts import MATRICES, matrix_shapes, stacked_experts
from .shards import Stored
from .weight import Weight, checked_weight, scale_names

#: Each of transformers' stacks -> the matrices that it holds for an expert.
STACKS = {"gate_up_proj": MATRICES[:2], "down_proj": MATRICES[2:]}
_QWEN_MATRICES = dict(zip(("gate_proj", "up_proj", "down_proj"), MATRICES, strict=True))
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(\w+)\.(\w+)")
_MOST_NAMED = 5


class Names:
    """Translates between a checkpoint's names and a model's, by transformers' rules."""

    def __init__(self, rules: Iterable[Any]) -> None:
        self._rules = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        # All of a layer's experts share a lookup.
        self._renamed = cache(lambda name: _rename(name, self._rules))

    def candidates(self, stored: str) -> Sequence[str]:
        """The model's names that this may stand for."""
        if match := _EXPERT.fullmatch(stored):
            rest = f"{match[2]}.{_QWEN_MATRICES.get(match[3], match[3])}.{match[4]}"
            names = self._renamed(match[1]) + rest, match[1] + rest
        else:
            names = self._renamed(stored), stored
        return [*names, *(f"model.{name}" for name in names)]

    def as_stored(self, name: str, stored: Collection[str]) -> str:
        """What this checkpoint would call one of the model's weights."""
        if any(".attn." in each for each in stored):
            name = _rename(name, [rule.reverse_transform() for rule in reversed(self._rules)])
            # Only the compressors' norms are renamed, but the reversed rule takes attention's too.
            name = name.replace(".attn.norm.", ".attn.kv_norm.")
        if not any(each.startswith("model.") for each in stored):
            name = name.removeprefix("model.")
        if (match := _EXPERT.fullmatch(name)) and not any(".w1." in each for each in stored):
            matrix = next(qwen for qwen, ours in _QWEN_MATRICES.items() if ours == match[3])
            name = f"{match[1]}{match[2]}.{matrix}.weight"
        return name


def match_names(model: nn.Module, stored: Collection[str], names: Names) -> dict[str, str]:
    """The model's name for each stored weight. Of those that are tied, one is enough.

    An index has all that this needs, so it can refuse a checkpoint before the download.
    """
    whole = model.state_dict(keep_vars=True)
    matrices = _expert_matrices(model)
    places: dict[str, str] = {}
    holders: dict[str, str] = {}
    for name in stored:
        own = next((n for n in names.candidates(name) if n in whole or n in matrices), None)
        if own is None:
            continue
        places[name] = own
        for part in _parts(own, len(whole[own])) if _is_stack(own) else [own]:
            if holders.setdefault(part, name) != name:
                raise ValueError(f"{holders[part]} and {name} both hold {part}")

    found = {id(tensor) for name, tensor in whole.items() if name in holders}
    missing = [name for name in whole if id(whole[name]) not in found and not _is_stack(name)]
    missing += [name for name in matrices if name not in holders]
    # Whether a weight should have scales is for its dtype to tell.
    scales = {scale for name in stored for scale in scale_names(name)}
    extra = [name for name in stored if name not in places and name not in scales]
    _refuse(_listed(missing, lambda name: _describe(name, names, stored)), extra)
    return places


def match_weights(
    model: nn.Module, stored: Mapping[str, Stored], names: Names, fp8_block: tuple[int, int] | None
) -> dict[str, Weight]:
    """Every weight of the whole stock model."""
    places = match_names(model, stored, names)
    likes = {**model.state_dict(keep_vars=True), **_expert_matrices(model)}
    weights: dict[str, Weight] = {}
    used = set(places)
    for name, own in places.items():
        weight = checked_weight(stored[name], likes[own], stored, fp8_block)
        weights |= _unstacked(own, weight)
        if weight.scales:
            used.add(weight.scales.name)
    _refuse("", [name for name in stored if name not in used])
    return weights


def _refuse(missing: str, extra: Sequence[str]) -> None:
    faults = [f"lacks {missing}"] if missing else []
    if extra:
        faults.append(f"has {_listed(extra, str)}, which the model has no place for")
    if faults:
        raise ValueError(f"the checkpoint {', and it '.join(faults)}")


def _expert_matrices(model: nn.Module) -> dict[str, Tensor]:
    matrices: dict[str, Tensor] = {}
    for name, stacked in stacked_experts(model).items():
        like = {m: stacked.down_proj.new_empty(s) for m, s in matrix_shapes(stacked).items()}
        for number in range(stacked.num_experts):
            matrices |= {f"{name}.{number}.{matrix}.weight": like[matrix] for matrix in like}
    return matrices


def _is_stack(name: str) -> bool:
    return name.rpartition(".")[2] in STACKS


def _parts(stack: str, experts: int) -> list[str]:
    module, _, leaf = stack.rpartition(".")
    return [f"{module}.{n}.{matrix}.weight" for n in range(experts) for matrix in STACKS[leaf]]


def _unstacked(name: str, weight: Weight) -> dict[str, Weight]:
    if not _is_stack(name):
        return {name: weight}
    experts, count = weight.shape[0], len(STACKS[name.rpartition(".")[2]])
    matrices = (matrix for number in range(experts) for matrix in weight.matrices(number, count))
    return dict(zip(_parts(name, experts), matrices, strict=True))


def _rename(name: str, rules: Iterable[Any]) -> str:
    for rule in rules:
        name, _ = rule.rename_source_key(name)
    return name


def _describe(name: str, names: Names, stored: Collection[str]) -> str:
    theirs = names.as_stored(name, stored)
    if not _EXPERT.fullmatch(name):
        return theirs if theirs == name else f"{theirs} (the model's {name})"
    if any(map(_is_stack, stored)):
        module, _, matrix, _ = name.rsplit(".", 3)
        stack = next(stack for stack, matrices in STACKS.items() if matrix in matrices)
        return names.as_stored(f"{module}.{stack}", stored)
    return theirs


def _listed(names: Sequence[str], describe: Callable[[str], str]) -> str:
    text = ", ".join(dict.fromkeys(map(describe, names[:_MOST_NAMED])))
    return f"{text} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else text
