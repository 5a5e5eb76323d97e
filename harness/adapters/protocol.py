"""What the harness asks of any engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from specparity.engine.requests import Output, Tokens
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.engine.trace import Trace


class Feature(StrEnum):
    """Something that a case may need an engine to do or to show."""

    TRACE = "trace"
    ORACLE = "oracle"
    """The oracle reads the engine's checkpoints."""
    ACCEPTANCE = "acceptance"
    TREES = "trees"
    GRAPHS = "graphs"
    LORA = "lora"
    PREFIX_CACHE = "prefix_cache"
    EVICT = "evict"
    ABORT = "abort"
    STOP_TOKENS = "stop_tokens"
    STOP_STRINGS = "stop_strings"
    LOGPROBS = "logprobs"
    PROMPT_LOGPROBS = "prompt_logprobs"
    SAMPLING = "sampling"
    SEED = "seed"
    SCRIPTED_DRAWS = "scripted_draws"
    PENALTIES = "penalties"
    CONSTRAINTS = "constraints"


@dataclass(frozen=True)
class EngineInfo:
    name: str
    version: str
    model: str
    features: frozenset[Feature]
    precision: str | None = None
    eos_tokens: Tokens = ()
    hints: Mapping[Feature, str] = field(default_factory=dict)
    """For a feature that is missing, the flag that would supply it."""
    adapters: tuple[str, ...] = ()
    """The sources that `LoadAdapter` may name."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The engine's own generation options, each with a JSON value worth trying."""
    identity: Mapping[str, str] = field(default_factory=dict)
    """What the engine says about its model. Two engines that disagree on an entry serve different models."""
    vocab_size: int | None = None
    context: int | None = None
    """The most tokens that one request may hold."""
    device: str | None = None
    """Where the engine says that it runs, such as `cuda`."""
    logprobs_after_penalties: bool = False
    """The logprobs that it returns are taken after the penalties, and not from the model's own logits."""
    clips_last_step: bool = False
    """Its last step drafts, or counts, no further than the request's limit."""
    drafts_in_first_pass: bool = False
    """It verifies drafts in the pass over the prompt, and counts that as a step."""


@dataclass(frozen=True)
class Run:
    settings: Settings
    """As they took effect."""
    scenario: Scenario
    outputs: Mapping[str, Output]
    """By request id."""
    trace: Trace | None = None
    replicas: tuple["Run", ...] = ()
    """On several ranks, each replica's part of the run. `trace` then holds their traces one after another."""
    signs: Mapping[str, int] = field(default_factory=dict)
    """Evidence that the engine gave about the run as a whole. A kind that it does not count has no entry."""
    asked: Settings | None = None
    """What the run was asked for, where a server states other settings."""
    most_at_once: int = 1
    """The most requests that had been submitted and had not ended."""
    acceptance_settings: Mapping[str, object] = field(default_factory=dict)
    """The engine's own settings that make it accept other drafts than its drafter and shape imply."""


class Adapter(Protocol):
    def describe(self) -> EngineInfo: ...

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        """Play the scenario from cold caches. `settings.drafter` is None for the run without speculation.

        Raises `EngineError` when the engine crashes, hangs or answers nonsense.
        """

    def close(self) -> None: ...
