"""All that a model's cached states depend on, besides its input."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.runtime.torch_private import hooks, version_of
from ..patching.derivatives import is_plain_tensor
from ..patching.modules import IDLE_HOOKS

#: Of each weight's values. They show most writes that torch does not count, as through `.data`.
_SAMPLES = 32
_ADAPTER_SETTINGS = ("disable_adapters", "active_adapters", "merged_adapters", "scaling")


def fingerprint(model: Any) -> object:
    tensors = list(chain(model.parameters(), model.buffers()))
    devices = dict.fromkeys(each.device.type for each in tensors if not each.is_meta)
    return (
        [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in devices],
        repr(model.config.to_dict()),
        _hook_keys(None),
        list(map(_settings, model.modules())),
        list(map(_identity, tensors)),
        [bytes(torch.cat(same).tolist()) for same in _samples(tensors)],
    )


def _hook_keys(module: nn.Module | None) -> list[int]:
    named = chain(hooks(module, "forward").items(), hooks(module, "forward_pre").items())
    return [key for key, hook in named if getattr(hook, "__module__", "") != IDLE_HOOKS]


def _settings(module: nn.Module) -> object:
    public = (value for name, value in vars(module).items() if not name.startswith("_"))
    plain = [value for value in public if isinstance(value, int | float | str)]
    names = _ADAPTER_SETTINGS if "_disable_adapters" in vars(module) else ()
    adapters = [repr(getattr(module, name, None)) for name in names]
    return type(module), plain, id(vars(module).get("forward")), _hook_keys(module), adapters


def _identity(tensor: Tensor) -> object:
    version = None if tensor.is_inference() else version_of(tensor)
    address = tensor.data_ptr() if is_plain_tensor(tensor) else None
    return id(tensor), version, address, tensor.dtype, tensor.device, tensor.shape


def _samples(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """As bytes, for each device."""
    found: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if is_plain_tensor(tensor) and not tensor.is_meta and tensor.is_contiguous():
            # An odd step visits different columns.
            values = tensor.detach().view(-1)[:: tensor.numel() // _SAMPLES | 1]
            dense = values.clone(memory_format=torch.contiguous_format)
            found.setdefault(tensor.device, []).append(dense.view(torch.uint8))
    yield from found.values()
