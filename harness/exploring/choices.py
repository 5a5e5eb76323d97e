"""Seeded choices."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")


class Choices:
    def __init__(self, seed: int) -> None:
        self._random = Random(seed)

    def among(self, values: Sequence[T]) -> T:
        """A value that is listed twice comes twice as often."""
        return values[self.between(0, len(values) - 1)]

    def between(self, least: int, most: int) -> int:
        """`Random.random` is the one method whose stream Python promises to keep."""
        return least + int(self._random.random() * (most - least + 1))

    def one_in(self, count: int) -> bool:
        return self.between(1, count) == count
