"""Which tile a packed product takes. The choices are reasoned from machine code, and not timed."""

from dataclasses import dataclass

import torch

from ...runtime.triton.plan import Chip, blocks_in, power_of_two

#: A warp's slice of K is at least this long.
_LEAST_SLICE = 512


@dataclass(frozen=True)
class Product:
    """`groups` matrices, each of which has about `tokens` tokens."""

    is_fp4: bool
    x: torch.dtype
    scales: torch.dtype
    tokens: int
    inputs: int
    #: Of the gate and up together.
    rows: int
    groups: int = 1

    @property
    def scaled(self) -> int:
        """The inputs that share a scale."""
        return 32 if self.is_fp4 else 128


@dataclass(frozen=True)
class Tile:
    rows: int
    tokens: int
    #: Along K, for each slice.
    step: int
    warps: int
    stages: int
    #: Whether the scales go into the weights. If not, the sums take twice the registers.
    folds: bool
    slices: int = 1


def _wide_tiles(product: Product, chip: Chip, step: int, folds: bool) -> list[Tile]:
    if product.x != torch.bfloat16:
        return [Tile(64, 32, 32, 4, 2, folds)]
    # Where both operands pass through registers, two sets of sums for 128 rows would spill.
    rows = 128 if 90 <= chip.architecture < 120 else 64
    largest = Tile(128, 128, 64, 8, 4, folds) if folds else Tile(rows, 128, step, 8, 3, folds)
    return [largest, Tile(64, 64, step, 4, 3, folds), Tile(64, 32, step, 4, 4, folds)]


def tile_for(product: Product, chip: Chip) -> Tile:
    """The largest that the tokens half fill, and that gives most multiprocessors a block."""
    is_bf16 = product.x == torch.bfloat16
    folds = product.is_fp4 and is_bf16 and product.scales == torch.uint8
    step = 128 if folds else product.scaled
    for tile in _wide_tiles(product, chip, step, folds):
        blocks = blocks_in(product.rows, tile.rows) * blocks_in(product.tokens, tile.tokens)
        if 2 * product.tokens > tile.tokens and 2 * blocks * product.groups > chip.multiprocessors:
            return tile
    slices = min(power_of_two(product.inputs // _LEAST_SLICE + 1) // 2, 8 if is_bf16 else 4) or 1
    return Tile(16, 8, step, slices, 3, folds, slices)
