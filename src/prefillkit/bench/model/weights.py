"""Random weights of true sizes, and models that share their weights."""

import copy
from typing import Any

import torch
from torch import Tensor

#: Drawing every weight would take longer than timing. It is a prime, so that no two rows agree.
_DRAWN = 1_000_003


def fill(tensor: Tensor, deviation: float = 0.02) -> Tensor:
    drawn = (torch.randn(min(_DRAWN, tensor.numel())) * deviation).to(tensor.dtype)
    for part in torch.split(tensor.view(-1), _DRAWN):
        part.copy_(drawn[: len(part)])
    return tensor


def _allocate(tensor: Tensor) -> Tensor:
    """In place, so that tied weights stay tied."""
    zeros = torch.zeros_like(tensor, device="cpu")
    if isinstance(tensor, torch.nn.Parameter):
        zeros = torch.nn.Parameter(zeros, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, zeros)  # type: ignore[no-untyped-call]
    return tensor


@torch.no_grad()
def randomize(model: Any) -> Any:
    """Give values to a model on the meta device. They are the same each time."""
    torch.manual_seed(0)
    matrices = [weight for weight in model.parameters() if weight.numel() > _DRAWN]
    for tensor in {*model.parameters(), *model.buffers()} - {*matrices}:
        _allocate(tensor)
    # This draws nothing for those that are still on the meta device.
    model.initialize_weights()
    for weight in matrices:
        fill(_allocate(weight))
    # DeepSeek-V4's tables of routes start as zeros, which would send every token to one expert.
    for router in model.modules():
        if (table := getattr(router, "tid2eid", None)) is not None:
            table.copy_(torch.rand(len(table), len(router.weight)).topk(table.shape[1]).indices)
    return model.eval()


def share_weights(model: Any) -> Any:
    """A copy that can be patched or quantized without changing `model`."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
