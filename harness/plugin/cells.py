"""The decorators that give a test its cells. A cell is one value for each axis, and becomes one case.

An axis that is a field of `Settings` reaches the test through the `settings` fixture, and any other as an argument.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import combinations, product
from typing import Any

import pytest

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import Settings
from specparity.harness.core.options import Options
from specparity.harness.drivers.served.config import load_config
from specparity.harness.plugin.stash import MARK

Cell = dict[str, Any]
DEFAULTS = {field.name: field.default for field in fields(Settings)}
_ENTANGLED = ("drafter", "num_steps", "topk", "num_draft_tokens", "max_num_seqs", "max_num_batched_tokens")
"""The settings of which one can rule out a value of another."""
_FULL_AXES = {"overlap": (False, True), "strict": (True, False)}
"""What `--full` adds to a test that names any setting."""


@dataclass(frozen=True)
class Matrix:
    axes: Mapping[str, Sequence[Any]]
    strength: int

    def cells(self, options: Options, settable: frozenset[str]) -> list[Cell]:
        """The cells to run. With a server or a real model each value occurs once, and axes it cannot set drop out."""
        slow = options.outside or options.model is not None
        axes, strength = dict(self.axes), 1 if slow else self.strength
        if options.full:
            strength += 1
            if not slow and axes.keys() & DEFAULTS.keys():
                axes |= {name: values for name, values in _FULL_AXES.items() if name not in axes}
        axes = {name: values for name, values in axes.items() if name in settable or name not in DEFAULTS}
        return cover(axes, strength, _possibility(axes))


@dataclass(frozen=True)
class Listed:
    default: Sequence[Cell]
    full: Sequence[Cell]

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(name for cell in (*self.default, *self.full) for name in cell))

    def cells(self, options: Options, settable: frozenset[str]) -> list[Cell]:
        """The cells to run. With `--model` and without `--full`, only the first."""
        cells = [*self.default, *self.full] if options.full else self.default[: 1 if options.model else None]
        possible = ({name: value for name, value in cell.items() if name in settable} for cell in cells)
        return list({cell_id(cell): cell for cell in possible}.values())


def _possibility(axes: Mapping[str, Sequence[Any]]) -> Callable[[Cell], bool]:
    """Whether a partial cell can be completed. A value that fits into no cell is the suite's mistake."""
    entangled = [name for name in axes if name in _ENTANGLED]
    valid: list[Cell] = []
    refusals: dict[tuple[str, Any], InputError] = {}
    for values in product(*(axes[name] for name in entangled)):
        cell = dict(zip(entangled, values, strict=True))
        try:
            insist(Settings(**cell).drafter or cell.get("topk", 1) == 1, "a topk above 1 needs a drafter")
            valid.append(cell)
        except InputError as error:
            refusals |= dict.fromkeys(cell.items(), error)

    @cache
    def completes(*part: tuple[str, Any]) -> bool:
        return any(all(cell[name] == value for name, value in part) for cell in valid)

    for setting, refusal in refusals.items():
        if not completes(setting):
            raise refusal
    return lambda cell: completes(*(item for item in cell.items() if item[0] in _ENTANGLED))


def _mark(axes: Mapping[str, Sequence[Any]], strength: int) -> pytest.MarkDecorator:
    for name, values in axes.items():
        if isinstance(values, str) or not values:
            raise InputError(f"the axis {name} needs a list of values, not {values!r}")
    mark: pytest.MarkDecorator = getattr(pytest.mark, MARK)
    return mark(Matrix(axes, strength))


def matrix(**axes: Sequence[Any]) -> pytest.MarkDecorator:
    """Runs a test in every possible combination of the axes' values, as in `@matrix(topk=[1, 4], graphs=[True])`.

    An axis that is a field of `Settings` arrives in the `settings` fixture, and any other as an argument. With a server
    or `--model`, each value only occurs once by default, and settings that cannot be set are dropped.
    """
    return _mark(axes, len(axes))


def pairs(**axes: Sequence[Any]) -> pytest.MarkDecorator:
    """As `matrix`, but only so that every pair of values occurs together; under `--full`, every triple."""
    return _mark(axes, 2)


def each(**axes: Sequence[Any]) -> pytest.MarkDecorator:
    """As `matrix`, but only so that every value occurs; under `--full`, every pair."""
    return _mark(axes, 1)


def listed(*cells: Cell, full: Sequence[Cell] = ()) -> pytest.MarkDecorator:
    """Runs a costly test in just these dicts of settings; under `--full`, also in those of `full`."""
    mark: pytest.MarkDecorator = getattr(pytest.mark, MARK)
    return mark(Listed(cells, full))


def cell_id(cell: Cell) -> str:
    """The part of a case id in brackets. Axes at their default are left out, so that a new axis renames nothing."""
    shown = {name: value for name, value in cell.items() if name not in DEFAULTS or value != DEFAULTS[name]}
    return ",".join(f"{name}={'none' if value is None else value}" for name, value in shown.items()) or "default"


def settable_axes(options: Options) -> frozenset[str]:
    if options.outside:
        return load_config(options).axes
    fixed = {"target", "drafter"} if options.model else set()
    if options.model and not options.draft:
        fixed |= {"topk", "num_draft_tokens"}
    if options.backend or options.attention or options.device != "cpu":
        fixed.add("backend")
    return frozenset(DEFAULTS) - fixed


def cover(axes: Mapping[str, Sequence[Any]], strength: int, possible: Callable[[Cell], bool]) -> list[Cell]:
    """Cells in which all values of any `strength` axes meet. `possible` says if a partial cell can be completed."""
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
