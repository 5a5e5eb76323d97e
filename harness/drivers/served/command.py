"""The command that starts a server, with the flags that settings stand for."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.engine.settings import OWN_DRAFTER, Settings
from specparity.harness.core.verdicts import Unsupported

Words = tuple[str, ...]

PORT = "{port}"
OTHER = "other"
_PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)\}")
_SETTINGS = frozenset(setting.name for setting in fields(Settings))
_FIXED = frozenset({"target", "device", "dtype"})
"""Settings that cannot be axes: they change what is right, so one baseline cannot serve two values."""


@dataclass(frozen=True)
class Command:
    words: Words
    folder: Path
    flags: Mapping[str, Mapping[str, Words]] = field(default_factory=dict)
    """For a setting, the words that each of its values adds. `other` stands for the values that are not listed."""
    env: Mapping[str, str] = field(default_factory=dict)
    health: str | None = None
    """A path that answers 200 when the server is ready. By default `/health`, or `/v1/models` without that."""

    def __post_init__(self) -> None:
        for name in self._names():
            insist(name in _SETTINGS or name == "port", f"{name!r} is neither port nor a setting, such as num_steps")

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(self._names()) & _SETTINGS - _FIXED

    def render(self, settings: Settings) -> Words:
        """The command for these settings, with `{port}` left in. Equal commands share one start of the server."""
        words = list(self.words)
        # Neither `other` nor `{drafter}` can say that the drafter's folder is the target's.
        listed = OWN_DRAFTER in self.flags.get("drafter", {})
        if settings.drafter == OWN_DRAFTER and "drafter" in self.axes and not listed:
            raise Unsupported(f"the configuration has no flags for drafter={OWN_DRAFTER}")
        for name, by_value in self.flags.items():
            value = _spell(settings, name)
            if value not in by_value and OTHER not in by_value and value not in ("true", "false", "none"):
                raise Unsupported(f"the configuration has no flags for {name}={value}")
            words += by_value.get(value, by_value.get(OTHER, ()) if value not in ("false", "none") else ())
        return tuple(_PLACEHOLDER.sub(lambda found: _spell(settings, found[1]), word) for word in words)

    def _names(self) -> Iterator[str]:
        yield from self.flags
        added = (word for by_value in self.flags.values() for words in by_value.values() for word in words)
        for word in (*self.words, *added):
            yield from _PLACEHOLDER.findall(word)


def _spell(settings: Settings, name: str) -> str:
    if name == "port":
        return PORT
    value = settings.shape.num_draft_tokens if name == "num_draft_tokens" else getattr(settings, name)
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def as_words(value: object, place: str) -> Words:
    """A list of words, or one string that is split as a shell would. No shell runs it."""
    if not isinstance(value, str):
        if not (isinstance(value, list) and all(type(word) in (str, int, float) for word in value)):
            raise InputError(f"{place} must be text or a list of words")
        return tuple(map(str, value))
    insist("\xa0" not in value, f"{place} holds a no-break space; type it as a space, or give a list")
    try:
        words = tuple(shlex.split(value.replace("\\\n", " ")))
    except ValueError as error:
        raise InputError(f"{place}: {str(error).lower()}") from error
    shell = {"|", "&&", "||", "&", ";", ">", "2>&1"} & set(words)
    insist(not shell, f"{place} is not run by a shell, so {min(shell, default='')} has no meaning")
    return words
