"""Which of a model's weights become int8, and which stay floats."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ...ops.runtime.pytorch.checks import FLOATS
from ...ops.runtime.torch_private import own_parameters
from ..linear.int8 import Int8Experts, Int8Linear, Int8Weight
from ..patching.classes import class_name
from ..patching.derivatives import is_plain_tensor
from ..patching.modules import has_stock_forward, is_stock

#: Routers and the delta rule's gates are small, and an error in one is multiplied.
_FLOAT_NAMES = {"gate", "router", "shared_expert_gate", "block_inject_weight", "forget_gate"}
_FLOAT_NAMES |= {"in_proj_a", "in_proj_b", "in_proj_ba", "a_proj", "b_proj", "dt_proj"}
_FLOAT_NAMES |= {"f_proj", "f_a_proj", "f_b_proj"}
_FLOAT_CLASSES = ("Router", "Gating", "Gate", "MultiheadAttention")
#: Those whose forward is known. A subclass's may compute anything.
_LINEARS = ("Linear", "Conv1D", "FalconLinear", "DeepseekV4GroupedLinear")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Matrix:
    """A Linear's weight, or one stack of experts."""

    #: Within the decoder, and without PEFT's wrappers. It ends with the Linear, or with the stack.
    name: str
    module: Any
    parameter: str
    parent: nn.Module

    @property
    def held(self) -> Any:
        """The module that has its codes, if it is int8 by now."""
        holder = self.module if self.parameter == "weight" else self.floats
        return holder if isinstance(holder, Int8Weight) else None

    @property
    def floats(self) -> Any:
        return getattr(self.module, self.parameter)

    def is_known(self) -> bool:
        """Whether its module is known to do nothing but multiply by it."""
        module = self.module
        if self.held or self.parameter not in own_parameters(module):
            return bool(self.held)
        if self.parameter == "weight":
            is_theirs = type(module).__module__.startswith(("torch.nn.modules.", "transformers."))
            return is_theirs and type(module).__name__ in _LINEARS and has_stock_forward(module)
        return (
            self.parameter in _STACKS
            # transformers sets this on the experts that share its forwards.
            and hasattr(module, "is_transposed")
            and not getattr(module, "has_post_expert_norm", False)
            and not _is_peft(self.parent)
            and (isinstance(module, Int8Experts) or is_stock(module))
        )

    def convert(self, weight: Tensor) -> None:
        """`weight` is laid out as the module's own."""
        if self.parameter != "weight":
            stack = weight.mT if self.module.is_transposed else weight
            Int8Experts.convert(self.module, self.parameter, stack)
        elif isinstance(self.module, Conv1D):
            Int8Linear.convert(self.module, weight.T)
            if _is_peft(self.parent):
                vars(self.parent)["fan_in_fan_out"] = False
        else:
            Int8Linear.convert(self.module, weight)


def matrices(model: Any) -> list[Matrix]:
    """All in the decoder's layers, but for routers, gates and adapters."""
    # In some encoders, the "decoder" is the head.
    for root in (model.get_decoder(), model.base_model):
        if found := list(_search(root, "", model, in_layers=False)):
            return found
    return []


def chosen(model: Any) -> list[Matrix]:
    """The same without tied weights, and those that transformers keeps in higher precision."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # While a model is loaded, its weights are not yet tied.
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    kept = [
        re.escape(pattern).replace(r"\*", ".*")
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
        for kind in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in getattr(part, kind, None) or ()
    ]

    def is_chosen(matrix: Matrix) -> bool:
        key = id(own_parameters(matrix.module).get(matrix.parameter))
        is_kept = any(re.search(rf"\.{pattern}\.", f".{matrix.name}.") for pattern in kept)
        return uses[key] < 2 and names.get(key) not in tied and not is_kept

    floats = [matrix for matrix in matrices(model) if not matrix.held]
    # Experts have both their stacks in int8, or neither.
    left = {matrix.module for matrix in floats if not is_chosen(matrix)}
    return [matrix for matrix in floats if matrix.module not in left]


def _search(module: nn.Module, name: str, parent: nn.Module, in_layers: bool) -> Iterator[Matrix]:
    if name.rpartition(".")[2] in _FLOAT_NAMES or class_name(module).endswith(_FLOAT_CLASSES):
        return
    if _is_peft(module):
        if base := getattr(module, "base_layer", None):
            yield from _search(base, name, module, in_layers)
        return
    if in_layers and isinstance(module, nn.Linear | Conv1D):
        yield Matrix(name, module, "weight", parent)
        return
    if in_layers and class_name(module).endswith("Experts"):
        stacks = [n for n, p in module.named_parameters(recurse=False) if p.dim() == 3]
        stacks += [n for n, child in module.named_children() if type(child) is Int8Weight]
        yield from (Matrix(f"{name}.{stack}", module, stack, parent) for stack in stacks)
    in_layers = in_layers or isinstance(module, nn.ModuleList)
    for own, child in module.named_children():
        yield from _search(child, f"{name}.{own}".lstrip("."), module, in_layers)


def _is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def obstacle(weight: Tensor) -> str | None:
    """Why it cannot be quantized, in words that follow "its weight"."""
    if weight.is_meta:
        return "is on the meta device, or offloaded: load with quantization_config=Int8Config()"
    if not weight.is_cpu:
        return f"is on {weight.device}, and int8 runs only on the CPU"
    if not is_plain_tensor(weight):
        return f"is sharded or already quantized: it is a {type(weight).__name__}"
    if weight.dtype not in FLOATS:
        return f"is {weight.dtype}, expected float32, bfloat16 or float16"
    # The rotation adds up 64 values.
    if (
        weight.numel()
        and not (64 * torch.stack(weight.detach().aminmax()).float()).isfinite().all()
    ):
        return "holds a NaN, an infinity or a value that is almost one"
    return None
