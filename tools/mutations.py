"""Where cosmic-ray's operators can change the engine, and a seeded sample of those changes."""

import ast
import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from random import Random

from cosmic_ray.ast import ast_nodes, get_ast  # type: ignore[import-untyped]
from cosmic_ray.mutating import mutate_code  # type: ignore[import-untyped]
from cosmic_ray.operators.provider import OperatorProvider  # type: ignore[import-untyped]

MUTATED = ("engine/**/*.py", "kernels/torch_backend.py")
Place = tuple[int, int]
"""A line and a column."""


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    operator: str
    occurrence: int

    @property
    def name(self) -> str:
        return f"{self.file}:{self.line} {self.operator} {self.occurrence}"

    def apply(self, source: str) -> str:
        return str(mutate_code(source, OperatorProvider()[self.operator](), self.occurrence))

    def diff(self, source: str) -> str:
        before, after = (text.splitlines(keepends=True) for text in (source, self.apply(source)))
        return "".join(difflib.unified_diff(before, after, self.file, self.file, n=2))


def _edits(source: str, mutant: Mutant) -> list[tuple[int, int, list[str]]]:
    """The ranges of lines that it replaces, each with its new lines."""
    before, after = (text.splitlines(keepends=True) for text in (source, mutant.apply(source)))
    steps = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return [(start, end, after[low:high]) for kind, start, end, low, high in steps if kind != "equal"]


def applied(source: str, mutants: Iterable[Mutant]) -> str:
    """With all of them, which must be `apart`."""
    lines = source.splitlines(keepends=True)
    for start, end, new in sorted((edit for mutant in mutants for edit in _edits(source, mutant)), reverse=True):
        lines[start:end] = new
    return "".join(lines)


def apart(mutants: Iterable[Mutant]) -> list[list[Mutant]]:
    """Few groups, in which no two mutants share a line."""
    lines = defaultdict[tuple[str, int], list[Mutant]](list)
    for mutant in mutants:
        lines[mutant.file, mutant.line].append(mutant)
    return [list(filter(None, group)) for group in zip_longest(*lines.values())]


def _annotations(source: str) -> Iterator[tuple[Place, Place]]:
    for node in ast.walk(ast.parse(source)):
        for part in filter(None, (getattr(node, field, None) for field in ("annotation", "returns"))):
            yield (part.lineno, part.col_offset), (part.end_lineno, part.end_col_offset)


def sites(file: str, source: str) -> list[list[Mutant]]:
    """The mutants of each place outside the type annotations."""
    nodes, annotations = list(ast_nodes(get_ast(source))), list(_annotations(source))
    provider, found = OperatorProvider(), defaultdict[Place, list[Mutant]](list)
    for name in (name for name in provider if not provider[name].arguments()):
        operator = provider[name]()
        places = (start for node in nodes for start, _ in operator.mutation_positions(node))
        for occurrence, place in enumerate(places):
            if not any(start <= place < end for start, end in annotations):
                found[place].append(Mutant(file, place[0], name, occurrence))
    return [found[place] for place in sorted(found)]


def sample(tree: Path, count: int, seed: int) -> list[Mutant]:
    """One mutant to a place, or the eleven of each `+` would crowd out the rest. A larger sample extends a smaller."""
    files = sorted(file for pattern in MUTATED for file in tree.glob(pattern))
    places = [site for file in files for site in sites(file.relative_to(tree).as_posix(), file.read_text("utf-8"))]
    generator = Random(seed)
    generator.shuffle(places)
    return [generator.choice(site) for site in places[:count]]
