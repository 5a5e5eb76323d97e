"""What a fault is, and how it takes hold of the engine's calls."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from traceback import walk_tb
from typing import Any

from specparity.engine.errors import InputError
from specparity.harness.core.verdicts import EngineError, Phase

EngineCall = Callable[..., Any]
Wrappers = Mapping[str, EngineCall]
"""By `module:name` below `specparity.engine`. A wrapper is given the original, and then the call's arguments."""


class Basis(StrEnum):
    OBSERVED = "observed"
    REVIEW = "raised in review"
    INFERRED = "inferred"
    ANALOGUE = "analogue"


@dataclass(frozen=True)
class Change:
    """Alone, a change that keeps the engine correct."""

    name: str
    description: str
    wrappers: Callable[[], Wrappers]
    """Called at each planting, so that nothing which the wrappers remember outlives it."""


@dataclass(frozen=True)
class Fault(Change):
    source: str
    basis: Basis
    phase: Phase
    """Where the damage first becomes visible. It is written before the diagnosis is run, and stays."""
    crashes: bool
    """The bug crashed its own engine, so a crash of ours counts as a catch."""
    inside_only: str | None = None
    """Why nothing that a server reports can show it."""


def harmless(wrappers: Callable[[], Wrappers]) -> Change:
    """The function's name and the first line of its docstring become the change's."""
    return Change(wrappers.__name__.replace("_", "-"), (wrappers.__doc__ or "").partition("\n")[0], wrappers)


def fault(
    source: str, basis: Basis, phase: Phase, crashes: bool = False, inside_only: str | None = None
) -> Callable[[Callable[[], Wrappers]], Fault]:
    return lambda wrappers: Fault(
        **vars(harmless(wrappers)), source=source, basis=basis, phase=phase, crashes=crashes, inside_only=inside_only
    )


class BrokenWrapper(EngineError):
    """A wrapper's own code raised. That says nothing about the suites."""


def _around(target: str, original: EngineCall, wrapper: EngineCall) -> EngineCall:
    def call(*args: Any, **keywords: Any) -> Any:
        return original(*args, **keywords)

    def replacement(*args: Any, **keywords: Any) -> Any:
        try:
            return wrapper(call, *args, **keywords)
        except (EngineError, InputError):
            raise
        except Exception as error:
            *callers, _ = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
            if call.__code__ in callers:
                raise
            raise BrokenWrapper(f"the wrapper of {target} is broken: {type(error).__name__}: {error}") from error

    return replacement


@contextmanager
def wrapped(wrappers: Wrappers) -> Iterator[None]:
    with ExitStack() as undo:
        for target, wrapper in wrappers.items():
            module, _, path = target.partition(":")
            inside, _, name = path.rpartition(".")
            try:
                owner = pkgutil.resolve_name(f"specparity.engine.{module}:{inside}")
                original = vars(owner)[name]
            except (ImportError, AttributeError, KeyError) as error:
                raise BrokenWrapper(f"the wrapper of {target} is broken: the engine has no such call") from error
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, _around(target, original, wrapper))
        yield


def inside(wrappers: Wrappers, when: Callable[..., object] = lambda *args: True) -> EngineCall:
    """A wrapper under which `wrappers` hold for the length of its call, `when` that call's arguments say so."""

    def wrapper(call: EngineCall, *args: Any) -> Any:
        with wrapped(wrappers if when(*args) else {}):
            return call(*args)

    return wrapper
