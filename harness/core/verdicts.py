"""How a case and a run end, and what a case collects on the way."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any

from specparity.harness.core.evidence import ASSUMED, FROM_OUTSIDE, NOT_SEEN, Evidence

REACH = ("longest_prompt", "longest_output", "most_at_once")


class Status(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    UNDECIDED = 3
    """A feature was not exercised, nothing was judged, the run was cut short, or the device is missing."""


class Verdict(StrEnum):
    """How a case ended."""

    PASSED = "passed"
    """Every check held, and all required evidence was seen."""
    WITHIN_NOISE = "within_noise"
    """It passed, but a token, a draft or a count differed by an amount that rounding explains."""
    FAILED = "failed"
    """A check or an assertion failed. The run exits with status 1."""
    ENGINE_ERROR = "engine_error"
    """The engine crashed, hung or answered nonsense. The run exits with status 1."""
    NOT_EXERCISED = "not_exercised"
    """Nothing failed, but required evidence is missing, so the case shows nothing. The run exits with status 3."""
    WAIVED = "waived"
    """It failed, and a waiver lists that failure as known."""
    UNSUPPORTED = "unsupported"
    """The engine lacks what the case needs. This is a skip, unless `--require` names the case."""


class Phase(StrEnum):
    """The part of an engine's work in which a run first went wrong. Without a trace it is a best guess."""

    WARMUP = "warm-up"
    """Start-up: warm-up passes and graph capture."""
    CACHE_REUSE = "cache reuse"
    """Matching a prompt against the prefix cache, and publishing blocks to it."""
    PREFILL = "prefill"
    """The target's pass over the prompt, which gives the first token."""
    GRAPH_DISPATCH = "graph dispatch"
    """Choosing a graph for a batch, and filling its input buffers."""
    DRAFT = "draft"
    """The drafter proposes a chain or a tree."""
    VERIFY = "verify"
    """The target's pass over the drafts."""
    ACCEPT = "accept"
    """Choosing the accepted drafts and the bonus token."""
    COMPACT = "compact"
    """Keeping the KV, tokens and logprobs of the accepted path, and dropping the rest."""
    DRAFT_EXTEND = "draft-extend"
    """The drafter reads the prompt or the accepted tokens into its own KV cache."""
    STOP = "stop"
    """Ending an output at an EOS, a stop or its length limit."""
    ACCOUNTING = "accounting"
    """The scheduler's books: pages, limits and reported counts."""


@dataclass(frozen=True)
class Finding:
    """One broken property."""

    phase: Phase
    claim: str
    """What is wrong, in words that do not vary from case to case, so that a waiver can match them."""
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
        """The phase and the claim, by which a report groups its failures."""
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
    """The reference engine raised an exception, and its traceback tells the phase."""

    def __init__(self, message: str, finding: Finding) -> None:
        super().__init__(message, finding)
        self.message, self.finding = message, finding

    def __str__(self) -> str:
        return self.message


class NotExercised(AssertionError):
    """A configured feature never took effect: verdict `not_exercised`."""


class Unsupported(Exception):
    """The engine lacks what the case needs: verdict `unsupported`. The message should say what would supply it."""


class Deferred(Exception):
    """The case needs a server that is down. It runs again after the others.

    The message names what it waits for. A case that still waits when rounds make no progress is an `engine_error`.
    """


@dataclass
class Ledger:
    """What one case has seen so far, over all its runs: evidence, counts and digests for its report."""

    evidence: Counter[str] = field(default_factory=Counter)
    required: list[str] = field(default_factory=list)
    """Evidence that must have been counted by the end. It is checked last, after every comparison."""
    tokens_compared: int = 0
    within_noise: bool = False
    """Some output differed from the scorer's choice, by no more than noise explains."""
    accept_lengths: Counter[int] = field(default_factory=Counter)
    """Steps by their number of accepted drafts, where the engine shows them."""
    accepted: int = 0
    drafted: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    outputs: list[str] = field(default_factory=list)
    """A digest of each run's greedy outputs."""
    reach: Counter[str] = field(default_factory=Counter)
    """The longest prompt, the longest output and the most requests at once in its runs."""
    choices: dict[Hashable, Any] = field(default_factory=dict)
    """The greedy choices of its runs without a trace, by their prefix. The whole-run check adds up their regret."""
    uncounted: dict[str, str] | None = None
    """After a run without a trace: the evidence that the engine keeps no count of, each with what would supply it."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """Required evidence that was not observed, with what took its place."""
    trusted: tuple[str, ...] = ()
    """Evidence that `--assume-speculation` takes as seen."""
    patient: bool = False
    """Go on after wrong accepted counts. Set under a waiver, so that a known drafting bug hides no later run."""
    wrong_counts: Finding | None = None
    """The first such finding. The case fails with it at its end."""

    def weigh(self) -> None:
        """Raises `NotExercised` if required evidence is missing, or `Unsupported` if only uncounted preemptions are."""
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
