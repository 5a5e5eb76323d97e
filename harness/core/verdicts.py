"""How a case and a run end, and what a case collects on the way."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any

from specparity.harness.core.evidence import ASSUMED, FROM_OUTSIDE, NOT_SEEN, Evidence


class Status(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    UNDECIDED = 3
    """A feature was not exercised, nothing was judged, the run was cut short, or the device is missing."""


REACH = ("longest_prompt", "longest_output", "most_at_once")


class Verdict(StrEnum):
    PASSED = "passed"
    WITHIN_NOISE = "within_noise"
    FAILED = "failed"
    ENGINE_ERROR = "engine_error"
    NOT_EXERCISED = "not_exercised"
    WAIVED = "waived"
    UNSUPPORTED = "unsupported"


class Phase(StrEnum):
    """The part of an engine's step in which a run first left the reference."""

    WARMUP = "warm-up"
    CACHE_REUSE = "cache reuse"
    PREFILL = "prefill"
    GRAPH_DISPATCH = "graph dispatch"
    DRAFT = "draft"
    VERIFY = "verify"
    ACCEPT = "accept"
    COMPACT = "compact"
    DRAFT_EXTEND = "draft-extend"
    STOP = "stop"
    ACCOUNTING = "accounting"


@dataclass(frozen=True)
class Finding:
    """One broken property."""

    phase: Phase
    claim: str
    """What is wrong, in words that do not vary from case to case."""
    request: str | None = None
    step: int | None = None
    position: int | None = None
    expected: str | None = None
    actual: str | None = None
    margin: float | None = None
    expected_tokens: tuple[int, ...] = ()
    actual_tokens: tuple[int, ...] = ()
    drawing: str | None = None
    """The draft tree, with the expected and the actual path."""
    reproduce: str | None = None
    """A command that shows the failure on an outside engine without specparity."""
    context: str | None = None
    """On an outside engine: the decoded prompt, both outputs around the difference, and the request's settings."""

    @property
    def title(self) -> str:
        """The same for every case that went wrong in this way."""
        return f"{self.phase}: {self.claim}"

    def __str__(self) -> str:
        places = (("request", self.request), ("step", self.step), ("position", self.position))
        where = ", ".join(f"{name} {value}" for name, value in places if value is not None)
        margin = None if self.margin is None else f"{self.margin:.3g}"
        values = (("expected", self.expected), ("actual", self.actual), ("margin", margin), ("request", self.reproduce))
        lines = [self.title + (f" ({where})" if where else "")]
        lines += [f"  {name + ':':<10}{value}" for name, value in values if value is not None]
        return "\n".join(
            lines + [f"  {line}" for text in (self.context, self.drawing) for line in (text or "").splitlines()]
        )


class Failure(AssertionError):
    """The property was broken: verdict `failed`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class EngineError(Exception):
    """The engine crashed, hung or answered nonsense: verdict `engine_error`."""


class Crash(EngineError):
    """An engine raised an exception in a place that we can see."""

    def __init__(self, message: str, finding: Finding) -> None:
        super().__init__(message, finding)
        self.message, self.finding = message, finding

    def __str__(self) -> str:
        return self.message


class NotExercised(AssertionError):
    """A configured feature never took effect: verdict `not_exercised`."""


class Unsupported(Exception):
    """The set-up lacks what the case needs, and the message says what would supply it: verdict `unsupported`."""


class Deferred(Exception):
    """The case needs a server that is down. It runs again after the others.

    The message names what it waits for. A case that still waits when rounds make no progress is an `engine_error`.
    """


@dataclass
class Ledger:
    """What one case has seen so far."""

    evidence: Counter[str] = field(default_factory=Counter)
    required: list[str] = field(default_factory=list)
    """Evidence that must have been counted by the end. It is weighed last, after every comparison."""
    tokens_compared: int = 0
    within_noise: bool = False
    """Some output differed from the reference's choice, by no more than noise explains."""
    accept_lengths: Counter[int] = field(default_factory=Counter)
    """Steps by their number of accepted drafts, where the engine shows them."""
    accepted: int = 0
    drafted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    outputs: list[str] = field(default_factory=list)
    """A digest of each run's greedy outputs."""
    reach: Counter[str] = field(default_factory=Counter)
    """The largest value of each of `REACH` in its runs."""
    choices: dict[Hashable, Any] = field(default_factory=dict)
    """The greedy choices of its runs on an outside engine, by all that came before them."""
    uncounted: dict[str, str] | None = None
    """After a run without a trace: the evidence that the engine keeps no count of, each with what would supply it."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """Required evidence that was not observed, with what took its place."""
    trusted: tuple[str, ...] = ()
    """Evidence that the user vouches for."""
    patient: bool = False
    """The case has a waiver, so wrong counts do not end it: a known drafting bug must not hide its later runs."""
    wrong_counts: Finding | None = None
    """The first that it has gone on after."""

    def weigh(self) -> None:
        """Raises `NotExercised` if required evidence is missing, or `Unsupported` if only a counter is."""
        missing: dict[str, None] = {}
        for name in (name for name in self.required if not self.evidence[name]):
            if name in self.trusted:
                self.stand_ins[name] = ASSUMED
            elif self.uncounted is None or name not in FROM_OUTSIDE:
                missing[name] = None
            else:
                # Few servers count padded replays apart from the others.
                weaker = [one for one in FROM_OUTSIDE[name] if one in self.evidence or one != Evidence.PADDED_STEPS]
                missing |= dict.fromkeys(one for one in weaker if not self.evidence[one])
                self.stand_ins[name] = " and ".join(weaker) or NOT_SEEN
        uncounted = self.uncounted or {}
        if list(missing) == [Evidence.PREEMPTIONS] and Evidence.PREEMPTIONS in uncounted:
            raise Unsupported(f"the case needs preemptions, and {uncounted[Evidence.PREEMPTIONS]}")
        if missing:
            names = (f"{name} ({uncounted[name]})" if name in uncounted else name for name in missing)
            raise NotExercised(f"never happened: {', '.join(names)}")
