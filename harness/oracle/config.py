"""A checkpoint's JSON settings, read with their types checked."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist

MAX_BYTES = 1 << 26
MAX_SIZE = 1 << 24


@dataclass(frozen=True)
class CheckpointConfig:
    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "CheckpointConfig":
        insist(path.is_file(), f"{path.parent} has no {path.name}")
        insist(path.stat().st_size <= MAX_BYTES, f"{path} is larger than {MAX_BYTES >> 20} MB")
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}") from error
        insist(isinstance(values, dict), f"{path} does not hold a JSON object")
        return cls(path, values)

    def get(self, name: str, default: Any = None) -> Any:
        """A null counts as absent."""
        value = self.values.get(name)
        return default if value is None else value

    def check(self, condition: object, name: str, problem: str) -> None:
        if not condition:
            found = f"{name}={json.dumps(self.values[name])[:80]}" if name in self.values else f"the missing {name}"
            raise InputError(f"{self.path}: {found} {problem}")

    def size(self, name: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(name, default)
        fits = type(value) is int and least <= value <= most
        self.check(fits, name, f"must be a whole number from {least} to {most}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        self.check(type(value) in (int, float) and 0 < value < math.inf, name, "must be a positive number")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self.get(name, False)
        self.check(type(value) is bool, name, "must be true or false")
        return bool(value)

    def indices(self, name: str, below: int) -> tuple[int, ...]:
        """A list, a single number or nothing."""
        value = self.get(name, [])
        values = value if isinstance(value, list) else [value]
        fits = all(type(index) is int and 0 <= index < below for index in values)
        self.check(fits, name, f"must hold whole numbers from 0 to {below - 1}")
        return tuple(values)

    def section(self, name: str) -> "CheckpointConfig":
        values = self.get(name, {})
        self.check(isinstance(values, dict), name, "must be a JSON object")
        return CheckpointConfig(self.path, values)

    def only(self, name: str, *supported: object) -> None:
        """Refuse a setting that is present with any other value."""
        hint = f"; supported: {', '.join(map(json.dumps, supported))}" if supported else ""
        self.check(self.get(name) in (None, *supported), name, f"is not supported{hint}")
