"""Covering arrays: few rows in which every possible combination of a few axes' values occurs."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, product
from typing import Any

Cell = dict[str, Any]


def cover(axes: Mapping[str, Sequence[Any]], strength: int, possible: Callable[[Cell], bool]) -> list[Cell]:
    """Greedy and deterministic. A partial cell that is `possible` must have a possible completion."""
    names, sizes = list(axes), [len(values) for values in axes.values()]
    strength = min(strength, len(names))
    if not strength:
        return [{}]

    def cell(row: Mapping[int, int]) -> Cell:
        return {names[axis]: axes[names[axis]][row[axis]] for axis in sorted(row)}

    def gain(row: dict[int, int], axis: int, value: int) -> tuple[int, int]:
        new = (tuple(sorted((*others, (axis, value)))) for others in combinations(row.items(), strength - 1))
        return sum(one in uncovered for one in new), -uses[axis][value]

    widest_first = sorted(range(len(names)), key=lambda axis: -sizes[axis])
    uncovered = {
        tuple(sorted(zip(chosen, values, strict=True))): None
        for chosen in combinations(widest_first, strength)
        for values in product(*(range(sizes[axis]) for axis in chosen))
        if possible(cell(dict(zip(chosen, values, strict=True))))
    }
    uses, rows = [[0] * size for size in sizes], []
    while uncovered:
        row = dict(next(iter(uncovered)))
        for axis in (axis for axis in widest_first if axis not in row):
            ranked = sorted(range(sizes[axis]), key=lambda value: gain(row, axis, value), reverse=True)
            row[axis] = next(value for value in ranked if possible(cell({**row, axis: value})))
        for combination in combinations(sorted(row.items()), strength):
            uncovered.pop(combination, None)
        for axis, value in row.items():
            uses[axis][value] += 1
        rows.append(row)
    return [cell(row) for row in sorted(rows, key=lambda row: sorted(row.items()))]
