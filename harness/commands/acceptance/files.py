"""Outputs that an engine gave earlier: a file of tokens, or a recording."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Acceptance, Tokens
from specparity.harness.baseline.recording import KIND, Recording
from specparity.harness.core.files import read_text
from specparity.harness.core.validation import check_counts, check_schema, validated
from specparity.harness.oracle.acceptance import SCHEMA, Continuation
from specparity.harness.prompts.files import MAX_FILE_BYTES, json_entries

_FINEST_FIRST = ("accepted_per_step", "histogram", "accepted")
"""Of these figures only the first that a line gives is read."""


def recorded(recording: Recording, path: Path) -> list[Continuation]:
    origin = f"{recording.info.name} {recording.info.version}, as recorded"
    return [
        Continuation(scored.request.prompt, scored.tokens, (), scored.acceptance, f"{path}, output {number}", origin)
        for number, scored in enumerate(recording.scored_outputs)
    ]


def read_continuations(path: Path) -> list[Continuation]:
    text = read_text(path, MAX_FILE_BYTES)
    insist(KIND not in text[:100], f"{path} is a recording: give it as --recording")
    given = [_parse(entry, place, str(path)) for place, entry in json_entries(text, path)]
    insist(given, f"{path}: the file holds no request")
    return given


@dataclass(frozen=True)
class _Line:
    input_ids: Tokens
    output_ids: Tokens
    lookahead_ids: Tokens | None = None
    accepted_per_step: tuple[int, ...] | None = None
    histogram: tuple[int, ...] | None = None
    accepted: int | None = None

    def __post_init__(self) -> None:
        insist(self.input_ids and self.output_ids, "input_ids and output_ids must each hold a token or more")
        for name, value in vars(self).items():
            check_counts(name, value if isinstance(value, tuple) else [value or 0])

    @property
    def reported(self) -> Acceptance | None:
        if self.accepted_per_step is not None:
            return Acceptance(sum(self.accepted_per_step), per_step=self.accepted_per_step)
        if self.histogram is not None:
            return Acceptance(sum(n * steps for n, steps in enumerate(self.histogram)), histogram=self.histogram)
        return None if self.accepted is None else Acceptance(self.accepted)


def _parse(entry: Any, place: str, origin: str) -> Continuation:
    try:
        check_schema(entry, SCHEMA)
        given = [name for name in _FINEST_FIRST if isinstance(entry, dict) and entry.get(name) is not None]
        line = validated(_Line, entry | dict.fromkeys(given[1:]) if given else entry, extra_keys=True)
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    return Continuation(line.input_ids, line.output_ids, line.lookahead_ids or (), line.reported, place, origin)
