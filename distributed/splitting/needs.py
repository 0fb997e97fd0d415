"""What a rank will hold of a model, without downloading a weight.

This takes the loader's steps on the meta device, as the first rank: no other holds more.
"""

from dataclasses import dataclass
from typing import Any

from ...models.checkpoints.files import Files
from ...models.checkpoints.filling import held_bytes
from ...models.checkpoints.quantization import Quantization
from ...models.linear.experts import WholeExperts, stacked_experts
from ...models.linear.packed import FP4
from ..replica import Replica, lone_group
from .checkpoint import Checkpoint
from .expert_parallel import own_experts
from .family import Family
from .loader import pack_linears
from .tensor_parallel import Sharder


@dataclass(frozen=True)
class MeshNeeds:
    """In bytes, for each rank."""

    cp_size: int
    tp_size: int
    weights: int
    weights_with_ep: int | None  # None where `expert_parallel` changes nothing
    cache_a_token: float


@dataclass(frozen=True)
class Needs:
    model: str
    checked: str  # how much of the checkpoint was there to be checked
    meshes: list[MeshNeeds]


def needs_of(name_or_folder: str, ranks: int) -> Needs:
    """For each way in which the model can be split over a replica of `ranks`."""
    checkpoint = Checkpoint(Files(name_or_folder), None)
    checked, meshes = checkpoint.check_without_download(), []
    model, family, quantization = checkpoint.model, checkpoint.family, checkpoint.quantization
    name = f"{checkpoint.class_name} in {str(model.dtype).removeprefix('torch.')}"
    if quantization and stacked_experts(model):
        name += f", with {'FP4' if quantization.experts.codes == FP4 else 'FP8'} experts"
    for tp_size in (size for size in range(1, ranks + 1) if ranks % size == 0):
        replica = Replica(lone_group(ranks // tp_size), lone_group(tp_size), "cpu")
        try:
            family.shard_weights(model, Sharder(replica, model, is_empty=True))
        except ValueError:
            continue  # The TP size does not divide the model.
        meshes.append(_on_mesh(checkpoint.empty_model(), family, replica, quantization))
    return Needs(name, checked, meshes)


def _on_mesh(
    model: Any, family: Family, replica: Replica, quantization: Quantization | None
) -> MeshNeeds:
    cp_size, tp_size = replica.cp.size(), replica.tp.size()
    format = quantization.experts if quantization and quantization.experts.has_kernel() else None
    experts = spread_experts = 0
    layers = stacked_experts(model)
    for name, stacked in layers.items():
        each = held_bytes(WholeExperts(stacked, [0], lambda _: format))
        whole = each * len(own_experts(stacked, replica, over_cp=False))
        experts += whole if format else each * stacked.num_experts // tp_size
        spread_experts += each * len(own_experts(stacked, replica, over_cp=True))
        model.set_submodule(name, WholeExperts(stacked, [], lambda _: format))

    sharder = Sharder(replica, model, is_empty=True)
    if tp_size > 1:
        family.shard_weights(model, sharder)
        sharder.apply()
    if quantization:
        pack_linears(model, family, sharder.cuts(), lambda _: quantization.linears)
    rest = held_bytes(model)
    with_ep = rest + spread_experts if layers and cp_size > 1 else None
    cache = family.cached_values(model.config.get_text_config(), tp_size) * model.dtype.itemsize
    return MeshNeeds(cp_size, tp_size, rest + experts, with_ep, cache)
