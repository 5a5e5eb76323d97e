"""Plain choices on top of Hypothesis's `draw`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")


@dataclass(frozen=True)
class Choices:
    draw: st.DrawFn

    def among(self, values: Sequence[T]) -> T:
        """The simplest value comes first, and one that is listed twice comes twice as often."""
        return values[self.between(0, len(values) - 1)]

    def between(self, least: int, most: int) -> int:
        return self.draw(st.integers(least, most))

    def one_in(self, count: int) -> bool:
        return self.between(1, count) == count
