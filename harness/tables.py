"""Users' TOML files."""

import tomllib
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError
from specparity.harness.prompts.files import read_text

MOST_BYTES = 1 << 22


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MOST_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def strings(value: object, what: str) -> tuple[str, ...]:
    """A list of strings, or one alone."""
    values = [value] if isinstance(value, str) else value
    if not (isinstance(values, list) and values and all(isinstance(one, str) and one.strip() for one in values)):
        raise InputError(f"{what} must be a string or a list of strings")
    return tuple(values)
