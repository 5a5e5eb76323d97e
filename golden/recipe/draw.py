"""Seeded random tensors."""

import zlib

import torch
from torch import Tensor

from specparity.golden.recipe.layout import ALL


class Draw:
    """A stream seeded by a name, so that remaking one model does not disturb another."""

    def __init__(self, name: str) -> None:
        self._generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def norm_weight(self, width: int) -> Tensor:
        return 0.7 + 0.6 * self.uniform(width)

    def orthogonal(self, rows: int, columns: int) -> Tensor:
        """Orthonormal columns; needs rows >= columns."""
        basis: Tensor = torch.linalg.qr(self.normal(rows, columns).double()).Q
        return basis.float()

    def matrix(self, rows: int, columns: int, gain: float, reads: slice = ALL, writes: slice = ALL) -> Tensor:
        """N(0, gain² / fan-in) from the columns it reads to the rows it writes, and zero elsewhere."""
        matrix = torch.zeros(rows, columns)
        block = matrix[writes, reads]
        block += self.normal(*block.shape) * gain / block.shape[1] ** 0.5
        return matrix
