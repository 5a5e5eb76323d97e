"""`Options` to and from command-line flags."""

import re
from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from pathlib import Path

from specparity.harness.keys import json_without_keys
from specparity.harness.options import Options

PYTEST_PREFIX = "specparity-"
OF_THE_ENGINE = ("device", "dtype", "backend", "attention", "faults", "observe")
OF_ITS_MODELS = ("model", "draft")
"""These two groups say which reference engine runs a scenario."""
_CREDENTIALS = re.compile(r"(?:(?<=://)|^(?!\w+://)).*@|[?#].*", re.DOTALL)


def _flag(name: str, prefix: str) -> str:
    return "--" + prefix + ("fault" if name == "faults" else name.replace("_", "-"))


def _dest(name: str, prefix: str) -> str:
    return prefix.replace("-", "_") + name


def add_flags(add_argument: Callable[..., object], prefix: str = "", only: Collection[str] | None = None) -> None:
    for option in fields(Options):
        if only is not None and option.name not in only:
            continue
        action = {bool: "store_true", tuple: "append"}.get(type(option.default), "store")
        dest = _dest(option.name, prefix)
        add_argument(_flag(option.name, prefix), dest=dest, action=action, default=None, **option.metadata)


def options_from(args: Namespace, prefix: str = "") -> Options:
    """An option that the command has no flag for keeps its default."""
    given = {option.name: getattr(args, _dest(option.name, prefix), None) for option in fields(Options)}
    given["faults"] = tuple(given["faults"] or ())
    return Options(**{name: value for name, value in given.items() if value is not None})


def as_flags(options: Options, prefix: str = "") -> tuple[str, ...]:
    """One word for each value that is not at its default."""
    flags = []
    for option in fields(Options):
        value, flag = getattr(options, option.name), _flag(option.name, prefix)
        if value != option.default:
            values = value if isinstance(value, tuple) else (value,)
            flags += [flag if one is True else f"{flag}={one}" for one in values]
    return tuple(flags)


def as_pytest_flags(options: Options) -> tuple[str, ...]:
    """Paths are absolute, since a worker behind a gateway starts in another folder."""
    paths = {name: value.absolute() for name, value in vars(options).items() if isinstance(value, Path)}
    return as_flags(replace(options, **paths), PYTEST_PREFIX)  # type: ignore[arg-type]


def as_public_flags(options: Options) -> tuple[str, ...]:
    """For reports: what decides the verdicts, without the parts of a URL or of the arguments that may hold a key."""
    baseline, candidate = (url and _CREDENTIALS.sub("", url) for url in (options.baseline, options.candidate))
    args = options.candidate_args and json_without_keys(options.candidate_args)
    return as_flags(replace(options, baseline=baseline, candidate=candidate, candidate_args=args, logs=None))
