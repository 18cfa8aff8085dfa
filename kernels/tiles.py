"""Tile sizes of the matrix kernels, and which are worth timing on a problem. This module does not import Triton.

Every tile fits the 99 KB of shared memory of sm_86 and sm_89 without spilling registers.
"""

from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"Triton {self.rows}x{self.columns}"

    def within_registers(self, dtype: torch.dtype, aligned: bool) -> "Tile":
        """Narrow a convolution's tile where fp32 operands or an address for each output would make it spill."""
        if precision(dtype) == "tf32x3":
            return self._replace(columns=32, warps=self.rows // 16)
        return self if aligned and dtype.itemsize == 2 else self._replace(columns=min(self.columns, 64))


# Pixels by output channels.
CONVOLUTION = (Tile(128, 128, 8, 3), Tile(128, 64, 8, 3), Tile(128, 32, 4, 3), Tile(64, 32, 4, 4))
# Output channels by taps times input channels.
WEIGHT_GRAD = (Tile(128, 128, 8, 3), Tile(64, 128, 8, 3))

PROGRAMS = 256
"""About two for each multiprocessor of an A100 or H100."""


def shortlist(tiles: tuple[Tile, ...], rows: int, columns: int, repeats: int) -> list[Tile]:
    """Return the two tiles that look best for `repeats` products of rows x columns. Each costs a compilation."""

    def cost(tile: Tile) -> int:
        programs = repeats * -(-rows // tile.rows) * -(-columns // tile.columns)
        return max(programs, PROGRAMS) * (tile.rows * tile.columns + 32 * (tile.rows + tile.columns))

    return sorted(tiles, key=cost)[:2]


def depth(dtype: torch.dtype) -> int:
    """Return how many terms of the sum one step takes: a 128-byte line."""
    return 128 // dtype.itemsize


def precision(dtype: torch.dtype) -> str:
    """Return how tensor cores multiply fp32: as TF32 where PyTorch lets cuDNN, or else as three such products."""
    allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "tf32x3" if dtype == torch.float32 and not allowed else "tf32"
