"""Prompt files: plain text with a prompt a line, JSON, JSON Lines, or a table."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.harness.core.files import read_text
from specparity.harness.prompts.entries import LIST_KEYS, is_one_prompt, parse_entry
from specparity.harness.prompts.records import Prompt
from specparity.harness.prompts.tables import table_prompts

MAX_FILE_BYTES = 1 << 30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
OTHER_FORMATS = (".xls", ".parquet", ".arrow", ".xlsx", ".yaml", ".yml", ".gz", ".zip", ".docx", ".rtf")
_GAP = re.compile(r"[\s,\ufeff]*")
_OPENS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    """Every row of the file, in order. One that is no prompt has a `problem`; a file with only those is refused."""
    suffix = path.suffix.lower()
    insist(suffix not in OTHER_FORMATS, f"{path}: {suffix} files are not read; save it as text, CSV or JSON Lines")
    text = read_text(path, MAX_FILE_BYTES)
    if suffix in TABLE_SUFFIXES:
        prompts = tuple(table_prompts(text, path))
    elif suffix in JSON_SUFFIXES or _OPENS_AS_JSON.match(text) or _is_json_lists(text, path):
        prompts = _json_document(text, path)
    else:
        prompts = tuple(_text_prompts(text, path))
    insist(prompts, f"{path}: the file holds no prompt")
    insist(not all(prompt.problem for prompt in prompts), f"{prompts[0].place}: {prompts[0].problem}")
    return prompts


def _is_json_lists(text: str, path: Path) -> bool:
    """Whether the whole text reads as JSON lists. Plain text may begin with a bracket too."""
    try:
        return all(isinstance(value, list) for _, _, value in _values(text, 0, len(text), path))
    except InputError:
        return False


def _text_prompts(text: str, path: Path) -> Iterator[Prompt]:
    for number, line in enumerate(text.split("\n"), 1):
        if prompt := line.replace("\ufeff", "").strip():
            yield Prompt(prompt, f"{path}, line {number}")


def json_entries(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """Each entry with its place in the file. JSON and JSON Lines read alike, as a sequence of values."""
    line, line_start, previous = 1, 0, 0
    for number, (start, value) in enumerate(_entries(text, path)):
        if breaks := text.count("\n", previous, start):
            line, line_start = line + breaks, text.rindex("\n", previous, start) + 1
        shares_its_line = number and not breaks
        yield f"{path}, line {line}" + (f", column {start - line_start + 1}" if shares_its_line else ""), value
        previous = start


def _json_document(text: str, path: Path) -> tuple[Prompt, ...]:
    """The prompts of a JSON file. In JSON Lines a broken line costs only itself; other broken JSON is refused."""
    try:
        return tuple(_json_prompts(json_entries(text, path)))
    except InputError:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if not _GAP.fullmatch(line)]
        first = lines if path.suffix.lower() in JSON_SUFFIXES[1:] and not _OPENS_AS_JSON.match(text) else lines[:2]
        if not any(_is_whole(line) for _, line in first):
            raise
    return tuple(prompt for number, line in lines for prompt in _json_line(line, path, f"{path}, line {number}"))


def _is_whole(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_line(line: str, path: Path, place: str) -> list[Prompt]:
    try:
        return list(_json_prompts((place, value) for _, value in _entries(line, path)))
    except InputError as error:
        return [Prompt("", place, str(error).removeprefix(f"{path}, line 1: "))]


def _json_prompts(entries: Iterable[tuple[str, object]]) -> Iterator[Prompt]:
    for place, value in entries:
        listed = [value[key] for key in LIST_KEYS if isinstance(value, dict) and isinstance(value.get(key), list)]
        if listed:
            yield from (parse_entry(entry, f"{place}, entry {number}") for number, entry in enumerate(listed[0], 1))
        else:
            yield parse_entry(value, place)


def _entries(text: str, path: Path) -> Iterator[tuple[int, object]]:
    for start, end, value in _values(text, 0, len(text), path):
        if isinstance(value, list) and not is_one_prompt(value):
            yield from ((offset, entry) for offset, _, entry in _values(text, start + 1, end - 1, path))
        else:
            yield start, value


def _values(text: str, start: int, stop: int, path: Path) -> Iterator[tuple[int, int, object]]:
    decoder = json.JSONDecoder()
    while (gap := _GAP.match(text, start)) and (start := gap.end()) < stop:
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not JSON: {error.msg} (column {error.colno})") from error
        except (RecursionError, ValueError) as error:
            line = text.count("\n", 0, start) + 1
            raise InputError(f"{path}, line {line}: a value is nested too deeply or has too many digits") from error
        yield start, end, value
        start = end
