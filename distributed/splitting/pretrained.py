"""The call that loads a checkpoint onto a mesh."""

import os
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ...models.versions import check_transformers_version
from .supported import replica_of


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    mesh: DeviceMesh,
    *,
    dtype: torch.dtype | None = None,
    expert_parallel: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    split: str = "auto",
    exchange: str = "boundary",
) -> Any:
    """Load this rank's share of a checkpoint, as a parallelized and patched model.

    Every rank of a replica must make the same call. If it fails on one, it raises on all.

    Args:
        name_or_folder: a safetensors checkpoint of Qwen3.5, its MoE or DeepSeek-V4.
        mesh: from `init_mesh`.
        dtype: of the activations and of weights that are not packed. By default the config's,
            or else that of the stored embedding.
        expert_parallel: spread the routed experts over the CP ranks as well as the TP ranks.
        revision: a branch, tag or commit on the hub.
        token, cache_dir: as in huggingface_hub. Each rank may have its own.
        split, exchange: as in `parallelize`.
    """
    replica = replica_of(mesh)
    # Each host may keep its copy in another place, so the weights are compared instead of the name.
    options = {
        "dtype": dtype,
        "expert_parallel": expert_parallel,
        "split": split,
        "exchange": exchange,
    }
    fields = {name: repr(value) for name, value in options.items()}
    with replica.call("from_pretrained", lambda: fields, interruptible=True):
        check_transformers_version()
        from ...models.checkpoints.files import Files
        from .loader import load

        files = Files(name_or_folder, revision, token, cache_dir)
        return load(files, replica, dtype, expert_parallel, split, exchange)
