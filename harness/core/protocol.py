"""The two halves of what is judged: a driver plays a scenario on an engine, and a scorer says what is right."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from specparity.engine.requests import Output, Request, Tokens
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.engine.trace import Captured, Decoded, Released, Trace
from specparity.harness.core.features import EngineInfo

if TYPE_CHECKING:
    from specparity.engine.trace import Array


class Observation(StrEnum):
    """A part of what a trace can show. A check runs only where its parts were observed."""

    TREES = "trees"
    """Each step's drafts and accepted path, with its logits where the engine shows them."""
    KV = "kv"
    GRAPHS = "graphs"
    SCHEDULE = "schedule"
    """Launches, pages and ranks. Only the reference engine shows these, and they are held to its own policy."""


@dataclass(frozen=True)
class Run:
    """What a driver saw of one scenario."""

    settings: Settings
    """The settings as they took effect."""
    scenario: Scenario
    outputs: Mapping[str, Output]
    """By request id."""
    trace: Trace | None = None
    replicas: tuple[Run, ...] = ()
    """On several ranks, each replica's part of the run. `trace` then holds their traces one after another."""
    counters: Mapping[str, int] = field(default_factory=dict)
    """Evidence from the engine's counters, for the whole run. A kind that it does not count has no entry."""
    asked: Settings | None = None
    """What the run was asked for, where a server states other settings."""
    most_at_once: int = 1
    """The most requests that had been submitted and had not ended."""
    acceptance_settings: Mapping[str, object] = field(default_factory=dict)
    """The engine's own settings that make it accept other drafts than its drafter and shape imply."""
    probed: Trace | None = None
    """The part of a trace that a probe or a client supplied. The checks on outputs and counts still all apply."""
    unprobed: str = ""
    """Why there is no such part, although a probe was asked for."""
    seconds: float = 0.0
    """How long a server took, from the first request to the last answer."""

    @property
    def observed(self) -> frozenset[Observation]:
        if self.trace or not self.probed:
            return frozenset(Observation if self.trace else ())
        seen = {
            Observation.TREES: any(self.probed.of(Decoded)),
            Observation.KV: any(event.kv for event in self.probed.of(Released)),
            Observation.GRAPHS: any(self.probed.of(Captured)),
        }
        return frozenset(part for part, there in seen.items() if there)


class Driver(Protocol):
    def describe(self) -> EngineInfo: ...

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        """Play the scenario from cold caches. `settings.drafter` is None for the run without speculation.

        Raises `EngineError` when the engine crashes, hangs or answers nonsense.
        """

    def close(self) -> None: ...


@runtime_checkable
class TakesTurns(Protocol):
    """A driver whose servers cannot all be up at once, so that it defers cases."""

    def begin_case(self, case_id: str) -> None:
        """Called before every attempt at a case."""

    def next_turn(self) -> None:
        """Called before each new round over the deferred cases."""


@dataclass(frozen=True)
class Scores:
    """The k likeliest tokens at each of n output positions, given the prompt and the tokens before."""

    ids: Array
    """[n, k], best first. Short rows are filled with -1."""
    logprobs: Array
    """[n, k], after the request's penalties, options and constraint and before its temperature. Filled with -inf."""
    raw: Array
    """[n, k]: the model's own logprobs of the same ids. NaN where an outside engine does not list one."""
    returned: Array | None = None
    """[n, k]: what a baseline returns for the same ids, where the request's penalties may have a part in that."""


class Scorer(Protocol):
    def score(self, request: Request, tokens: Tokens, adapter: str | None) -> Scores:
        """Teacher-force `tokens` after the request's prompt. `adapter` is the source of its LoRA adapter."""
