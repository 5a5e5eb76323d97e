"""Reading users' files, as text and as TOML, and writing files for them."""

import contextlib
import os
import re
import shutil
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist

MOST_BYTES = 1 << 22
MOST_KEY_CHARACTERS = 1000
MOST_DEPTH = 100
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MOST_DEPTH}}}", re.MULTILINE)
"""tomllib's time grows with the square of a dotted key's parts, so such a key is refused unparsed."""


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


def write_whole(path: Path, text: str) -> None:
    """Replaces the file in one step. After a full disk or a kill, the old file is still there."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".specparity-{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():  # A pipe or /dev/null must stay what it is.
            path.write_text(text, encoding="utf-8")
            return
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MOST_BYTES)
    insist(not _DEEP_KEY.search(text), f"{path}: a dotted key has more than {MOST_DEPTH} parts")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause = str(error)[-MOST_KEY_CHARACTERS:] + _odd_character(text, str(error))
        raise InputError(f"{path} is not valid TOML: {cause}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: a value is nested too deeply or has too many digits") from error
    _check_sizes(table, path, ())
    return table


def _odd_character(text: str, message: str) -> str:
    """A no-break space or a curly quote from a web page looks like what TOML wants, so it is named."""
    place = re.search(r"line (\d+), column (\d+)\)$", message)
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f": a {unicodedata.name(found, ascii(found)).lower()} stands there"


def _check_sizes(value: object, path: Path, keys: tuple[str, ...]) -> None:
    """Refuses what could not be printed in a message, turned into a float or handed to the system."""
    if len(keys) > MOST_DEPTH:
        raise InputError(f"{path}: {keys[0]} is nested more than {MOST_DEPTH} deep")
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value, 1):
            if len(str(key)) > MOST_KEY_CHARACTERS:
                raise InputError(f"{path}: the key {key!s:.40}... is longer than {MOST_KEY_CHARACTERS:,} characters")
            _check_sizes(member, path, (*keys, str(key)))
    elif isinstance(value, int) and value.bit_length() > 64:
        raise InputError(f"{path}: {'.'.join(keys)} is a number of more than 64 bits")
    elif isinstance(value, str) and "\0" in value:
        raise InputError(f"{path}: {'.'.join(keys)} holds a NUL character")


def strings(value: object, what: str) -> tuple[str, ...]:
    """A list of strings, or one alone."""
    values = [value] if isinstance(value, str) else value
    if not (isinstance(values, list) and values and all(isinstance(one, str) and one.strip() for one in values)):
        raise InputError(f"{what} must be a string or a list of strings")
    return tuple(values)
