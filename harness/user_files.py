"""Reading users' files, as text and as TOML."""

import tomllib
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist

MOST_BYTES = 1 << 22


def read_text(path: Path, most_bytes: int) -> str:
    """A user's UTF-8 file, or a one-line reason why it cannot be read."""
    try:
        insist(path.stat().st_size <= most_bytes, f"{path}: the file is larger than {most_bytes >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from error
    insist("\0" not in text, f"{path}: the file holds NUL bytes, as UTF-16 does; save it as UTF-8")
    return text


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
