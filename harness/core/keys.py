"""Keeps the API keys among an endpoint's arguments out of reports and printed commands."""

import json
import re
from collections.abc import Iterator, Mapping

HIDDEN = "<hidden>"
SHORTEST_KEY = 6
"""A shorter key is hidden only where it is a whole JSON string, as it may be part of any word."""
# `eos_token` and its like are words of the vocabulary, and a printed request needs them.
_NAME = re.compile(
    r"(key|secret|passw(or)?d|auth(orization)?|credential|cookie|(^|access|auth|api|bearer|hf|session)[_-]?token$)s?$",
    re.IGNORECASE,
)
_VALUE = re.compile(r"(?:Bearer |Basic )(\S+)|((?:sk-|hf_)\S{16,})")


def _keys(value: object, named: bool = False) -> Iterator[str]:
    """Texts under a name such as `api_key`, at any depth, and texts that look like a key under any name."""
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _keys(member, named or bool(_NAME.search(name)))
    elif isinstance(value, list):
        for member in value:
            yield from _keys(member, named)
    elif isinstance(value, str) and value:
        if found := _VALUE.fullmatch(value):
            yield found[1] or found[2]
        if named:
            yield value


def keys_in(args: object) -> list[str]:
    """The keys in `args` that are long enough to be hidden in any text."""
    return [key for key in _keys(args) if len(key) >= SHORTEST_KEY and "\0" not in key]


def without_keys(text: str, args: object) -> str:
    """`text` with the keys of an endpoint's `args` hidden. Call it before the text is cut or quoted for a shell."""
    for key in sorted(_keys(args), key=len, reverse=True):
        text = text.replace(quoted := json.dumps(key), f'"{HIDDEN}"')
        if len(key) >= SHORTEST_KEY:
            for spelling in (key, quoted[1:-1], quoted[1:-1].replace("/", "\\/")):
                text = text.replace(spelling, HIDDEN)
    return text


def json_without_keys(text: str) -> str:
    """`--candidate-args` with its keys hidden. If it is not JSON, all of it is hidden."""
    try:
        args = json.loads(text)
        return without_keys(json.dumps(args), args) if any(_keys(args)) else text
    except (ValueError, RecursionError):
        return HIDDEN
