"""Prompts in CSV or TSV. A row is read as a JSON object would be, with the header for its keys."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.harness.prompts.entries import PROMPT_KEYS, parse_entry
from specparity.harness.prompts.records import Prompt

HEADER_LINES = 20
"""How far down the header may stand, below a title or notes."""
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\0"
"""A delimiter that no file holds, for a table of one column, in which commas are part of the text."""


def table_prompts(text: str, path: Path) -> Iterator[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    text = text.rstrip().removesuffix("\n```")  # It may be pasted from Markdown.
    lines = [line + "\n" for line in text.split("\n")]
    start, delimiter, names = _header(lines, path)
    for number, cells in _rows(lines, start, delimiter):
        place = f"{path}, line {number}"
        if cells is None:
            yield Prompt("", place, "a quote is not closed, or text follows it")
        elif any(cells[len(names) :]):
            yield Prompt("", place, f"the row has {len(cells)} cells and the header {len(names)}; quote the text")
        elif any(cells) and _names(cells) != names:  # Files that were joined repeat their header.
            yield parse_entry(dict(zip(names, [*cells, *[""] * len(names)], strict=False)), place)


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip("\ufeff").lower() for cell in cells]


def _header(lines: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """The number of the first line that names a column of prompts, its delimiter, and its names."""
    for number, line in enumerate(lines[:HEADER_LINES], 1):
        for delimiter in (_ONE_COLUMN, *_DELIMITERS):
            _, cells = next(_rows([line], 0, delimiter))
            if set(names := _names(cells or ())) & set(PROMPT_KEYS):
                for name in PROMPT_KEYS:
                    if names.count(name) > 1:
                        raise InputError(f"{path}, line {number}: several columns are named {name}")
                return number, delimiter, names
    raise InputError(f"{path}: no column is named prompt, question, text or instruction in {lines[0][:80].strip()!r}")


def _rows(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each row with its line number. A row with a stray quote is None, and does not swallow the rows after it."""
    while start < len(lines):
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, length = [cell.strip() for cell in next(reader)], reader.line_num
        except csv.Error:
            cells, length = None, 1
        yield start + 1, cells
        start += length
