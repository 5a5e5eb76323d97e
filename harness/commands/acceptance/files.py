"""Outputs that an engine gave earlier: a file of tokens, or a recording."""

from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Acceptance
from specparity.harness.baseline.recording import KIND, Recording
from specparity.harness.core.files import read_text
from specparity.harness.oracle.acceptance import SCHEMA, Continuation
from specparity.harness.prompts.files import MAX_FILE_BYTES, json_entries

MOST = 1 << 32


def recorded(recording: Recording, path: Path) -> list[Continuation]:
    origin = f"{recording.info.name} {recording.info.version}, as recorded"
    return [
        Continuation(scored.request.prompt, scored.tokens, (), scored.acceptance, f"{path}, take {number}", origin)
        for number, scored in enumerate(recording.scored_outputs)
    ]


def read_continuations(path: Path) -> list[Continuation]:
    text = read_text(path, MAX_FILE_BYTES)
    insist(KIND not in text[:100], f"{path} is a recording: give it as --recording")
    given = [_parse(entry, place, str(path)) for place, entry in json_entries(text, path)]
    insist(given, f"{path}: the file holds no request")
    return given


def _parse(entry: Any, place: str, origin: str) -> Continuation:
    insist(isinstance(entry, dict), f"{place}: a request must be a JSON object")
    insist(entry.get("schema", SCHEMA) == SCHEMA, f"{place}: only schema {SCHEMA} can be read")
    prompt, output = _numbers(entry, "input_ids", place), _numbers(entry, "output_ids", place)
    if not prompt or not output:
        raise InputError(f"{place}: input_ids and output_ids must each hold a token or more")
    lookahead = _numbers(entry, "lookahead_ids", place) or ()
    return Continuation(prompt, output, lookahead, _reported(entry, place), place, origin)


def _reported(entry: dict[str, Any], place: str) -> Acceptance | None:
    """The finest of the figures that the line gives."""
    if (per_step := _numbers(entry, "accepted_per_step", place)) is not None:
        return Acceptance(sum(per_step), per_step=per_step)
    if (histogram := _numbers(entry, "histogram", place)) is not None:
        return Acceptance(sum(drafts * steps for drafts, steps in enumerate(histogram)), histogram=histogram)
    if (accepted := entry.get("accepted")) is None:
        return None
    insist(_is_count(accepted), f"{place}: accepted must be a whole number from 0 to {MOST - 1}")
    return Acceptance(int(accepted))


def _numbers(entry: dict[str, Any], name: str, place: str) -> tuple[int, ...] | None:
    if (values := entry.get(name)) is None:
        return None
    fits = isinstance(values, list) and all(map(_is_count, values))
    insist(fits, f"{place}: {name} must be a list of whole numbers from 0 to {MOST - 1}")
    return tuple(map(int, values))


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < MOST and value == int(value)
