"""What the parts' start-up checks share."""

import torch
from torch import Tensor

#: Relative. Roundings to bf16 differ by a fifth of it.
_TOLERANCE = 0.03


def random(*shape: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """The same at each call, and it leaves the engine's seed alone."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)


def require_close(ours: Tensor, theirs: Tensor) -> None:
    """Token by token, so that one wrong token among many is seen."""
    ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
    error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max()
    if not error < _TOLERANCE:
        raise ValueError(f"its results differ from this release's by {error:.0%}")
