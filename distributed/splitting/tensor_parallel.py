"""Tensor parallelism by slicing weights in place.

The shards are plain tensors. transformers' own plans apply only while it loads a model, and
neither they nor DTensor's styles cover attention sinks or grouped projections; plain shards also
let a block's branches share one all-reduce.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...models.checkpoints.filling import Cut
from ...models.linear.experts import WholeExperts
from ...models.linear.int8 import Int8Experts, Int8Linear, Int8Weight
from ...models.linear.packed import PackedLinear
from ...models.patching.modules import has_stock_forward, is_stock
from ...models.patching.tokenwise import TokenwiseHook
from ...ops.linear.reference import ROTATED
from ...ops.runtime.torch_private import hooks, own_parameters
from ..checksums import contents
from ..collectives import gather_in_decode, sum_in_decode
from ..replica import Replica
from .obstacles import name_in
from .shares import mark_share, share_of


class Sharder:
    """Plans how to cut a model down to one TP rank's share, and refuses what it cannot cut.

    Nothing changes before `apply`. A model that `is_empty` is on the meta device, to be loaded.
    """

    def __init__(self, replica: Replica, model: nn.Module, *, is_empty: bool = False) -> None:
        self._replica, self._model, self._is_empty = replica, model, is_empty
        self._cuts: dict[tuple[nn.Module, str], Cut] = {}
        self.rank, self.size = replica.tp.rank(), replica.tp.size()
        self._steps: list[Callable[[], object]] = []
        # Modules whose output will be only this rank's share.
        self._shares: dict[nn.Module, None] = {}

    def apply(self) -> None:
        for module in self._shares:
            if hooks(module, "forward") or hooks(module, "forward_pre"):
                raise self._refusal(module, "its hook would see only a share", "remove the hook")
        for step in self._steps:
            step()

    def cuts(self) -> dict[str, Cut]:
        """What `apply` has kept of each parameter that it cut."""
        paths = {module: path for path, module in self._model.named_modules()}
        return {f"{paths[module]}.{name}": cut for (module, name), cut in self._cuts.items()}

    def later(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self._steps.append(partial(function, *args, **kwargs))

    def require_divisible(self, config: Any, *names: str) -> None:
        for name in names:
            if (value := getattr(config, name)) % self.size:
                raise ValueError(
                    f"the model's {name} is {value}, expected a multiple of the TP size "
                    f"{self.size}, which is world_size / (dp_size * cp_size)"
                )

    def divide(self, module: nn.Module, *names: str, by: int | None = None) -> None:
        """Divide attributes that count heads or features."""
        self.require_stock(module)
        for name in names:
            self.later(setattr, module, name, getattr(module, name) // (by or self.size))

    def parameter(
        self,
        module: nn.Module,
        name: str,
        dim: int,
        sections: list[int] | None = None,
        shares: int | None = None,
    ) -> None:
        """Keep a share along `dim`: of each section, if several tensors are packed there.

        With fewer `shares` than ranks, neighbouring ranks keep the same one.
        """
        self.require_stock(module)
        shares = shares or self.size
        cut = Cut(dim, self.rank * shares // self.size, shares, sections)
        if isinstance(module, PackedLinear):
            return  # It was cut as it was loaded.
        if isinstance(module, Int8Linear | Int8Experts) and name != "bias":
            self._int8_matrix(module, name, cut)
            return
        whole = own_parameters(module).get(name)
        if type(whole) is not nn.Parameter or not whole.is_floating_point() or whole.itemsize < 2:
            raise self._refusal(module, f"its {name} is quantized or packed", "load plain weights")
        if whole.is_meta and not self._is_empty:
            raise self._refusal(module, f"its {name} is offloaded", "load it without a device_map")
        self.later(self._cut, module, name, cut)

    def outputs(
        self, linear: nn.Linear, sections: list[int] | None = None, shares: int | None = None
    ) -> None:
        """Keep a share of the output features."""
        self.parameter(linear, "weight", 0, sections, shares)
        if linear.bias is not None:
            self.parameter(linear, "bias", 0, sections, shares)
        self.divide(linear, "out_features", by=shares)
        self._shares[linear] = None

    def inputs(self, linear: nn.Linear) -> None:
        """Keep a share of the input features, which makes the output a partial sum."""
        self.parameter(linear, "weight", 1)
        self.divide(linear, "in_features")
        if self.rank != 0:
            self.later(linear.register_parameter, "bias", None)
        self._shares[linear] = None

    def gated_mlp(self, mlp: Any) -> None:
        self.require_stock(mlp)
        self.outputs(mlp.gate_proj)
        self.outputs(mlp.up_proj)
        self.inputs(mlp.down_proj)
        self._shares[mlp] = None

    def experts(self, experts: Any) -> None:
        """Keep a slice of every stacked expert, for equal work, or else some whole ones."""
        if isinstance(experts, WholeExperts):
            self.later(experts.keep, range(self.rank, experts.num_experts, self.size))
            self.later(mark_share, experts)
        else:
            self.divide(experts, "intermediate_dim")
            self.parameter(experts, "gate_up_proj", 1, [experts.intermediate_dim] * 2)
            self.parameter(experts, "down_proj", 2)
        self._shares[experts] = None

    def output_head(self, model: Any) -> None:
        """Shard the vocabulary, unless it does not divide or the embedding shares the weight."""
        head = model.get_output_embeddings()
        is_tied = head is not None and head.weight is model.get_input_embeddings().weight
        if head is None or is_tied or head.out_features % self.size:
            return
        self.outputs(head)
        self._make_whole(head, _concatenate)

    def sum_output(self, module: nn.Module) -> None:
        """Add up the ranks' partial sums after `module`."""
        self.require_stock(module)
        self._make_whole(module, _sum)

    def _make_whole(self, module: nn.Module, hook: Callable[..., Tensor]) -> None:
        # First of the hooks, so that the others see the whole output.
        self.later(module.register_forward_hook, TokenwiseHook(hook, self._replica), prepend=True)
        self._shares.pop(module, None)

    def _int8_matrix(self, module: nn.Module, name: str, cut: Cut) -> None:
        if share_of(module):
            return  # It was cut, before or after it was quantized.
        matrix: Any = module if isinstance(module, Int8Linear) else getattr(module, name)
        cuts_columns = cut.dim == matrix.codes.dim() - 1
        if cuts_columns and matrix.in_features % (cut.size * ROTATED):
            cause = f"its inputs were rotated in blocks of {ROTATED}, which a share would split"
            raise self._refusal(module, cause, "quantize after parallelize")
        for buffer in ("codes",) if cuts_columns else ("codes", "scales"):
            self.later(self._cut, matrix, buffer, cut)
        if matrix is not module:
            self.later(mark_share, module)
            self.later(_count_features, matrix, cut)

    def _cut(self, module: nn.Module, name: str, cut: Cut) -> None:
        whole = getattr(module, name).detach()
        parts = [whole.narrow(cut.dim, *span) for span in cut.spans(whole.shape[cut.dim])]
        share = torch.cat(parts, cut.dim)
        self._cuts[module, name] = cut
        origins = mark_share(module).origins
        if not whole.is_meta:
            origins[name] = contents(share), contents(whole)
        is_parameter = name in own_parameters(module)
        setattr(module, name, nn.Parameter(share, requires_grad=False) if is_parameter else share)

    def require_stock(self, module: nn.Module) -> None:
        is_ours = type(module) in (PackedLinear, Int8Linear, Int8Experts) and has_stock_forward(
            module
        )
        if not is_ours and not is_stock(module):
            cause = "it runs an adapter, a quantizer or another library's forward"
            raise self._refusal(module, cause, "merge or remove that")

    def _refusal(self, module: nn.Module, cause: str, remedy: str) -> ValueError:
        name = name_in(self._model, module)
        return ValueError(f"TP cannot shard {name}, as {cause}: {remedy}, or use CP and DP")


def _count_features(stack: Int8Weight, cut: Cut) -> None:
    name = "out_features" if cut.dim == 1 else "in_features"
    setattr(stack, name, getattr(stack, name) // cut.size)


# These hooks run in decode, so they make only calls that torch.compile can trace.


def _sum(replica: Replica, module: nn.Module, args: object, partial_sum: Tensor) -> Tensor:
    total = partial_sum.contiguous()
    sum_in_decode(total, replica.tp, "TP")
    return total


def _concatenate(replica: Replica, module: nn.Module, args: object, share: Tensor) -> Tensor:
    return torch.cat(gather_in_decode(share, replica.tp, "the logits"), dim=-1)
