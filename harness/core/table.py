"""A TOML table whose keys are taken one by one, so that a wrong type or a leftover key gets its own message."""

import difflib
import shlex
from collections.abc import Mapping
from typing import Any, TypeVar

from specparity.engine.errors import InputError, insist

T = TypeVar("T")

_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", dict: "a table", list: "a list"}


class Table:
    def __init__(self, values: Mapping[str, Any], name: str = "") -> None:
        self.values = values
        self._prefix = f"{name}." if name else ""
        self._asked: list[str] = []

    def get(self, key: str, kind: type[T]) -> T | None:
        self._asked.append(key)
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        insist(value is None or type(value) is kind, f"{self._prefix}{key} must be {_KINDS[kind]}")
        return value

    def positive(self, key: str, kind: type[T], most: int) -> T | None:
        value: Any = self.get(key, kind)
        insist(value is None or 0 < value <= most, f"{self._prefix}{key} must be above 0 and at most {most}")
        return None if value is None else kind(value)  # type: ignore[call-arg]

    def table(self, key: str) -> "Table":
        return Table(self.get(key, dict) or {}, self._prefix + key)

    def texts(self, key: str) -> tuple[str, ...]:
        values = self.get(key, list) or []
        insist(all(type(value) in (str, int, float) for value in values), f"{self._prefix}{key} must be a list of text")
        return tuple(map(str, values))

    def words(self, key: str) -> tuple[str, ...]:
        """A list of words, or one string that is split as a shell would. No shell runs it."""
        if not isinstance(self.values.get(key), str):
            return self.texts(key)
        text = str(self.get(key, str))
        insist("\xa0" not in text, f"{self._prefix}{key} holds a no-break space; type it as a space, or give a list")
        try:
            words = tuple(shlex.split(text.replace("\\\n", " ")))
        except ValueError as error:
            raise InputError(f"{self._prefix}{key}: {str(error).lower()}") from error
        shell = {"|", "&&", "||", "&", ";", ">", "2>&1"} & set(words)
        insist(not shell, f"{self._prefix}{key} is not run by a shell, so {min(shell, default='')} has no meaning")
        return words

    def finish(self) -> None:
        for key in self.values:
            close = difflib.get_close_matches(key.lower(), self._asked, 1)
            advice = f"did you mean {close[0]}?" if close else f"known keys: {', '.join(sorted(set(self._asked)))}"
            insist(key in self._asked, f"unknown key {self._prefix + key!r}; {advice}")
