"""What an engine offers, and what a run needs from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from specparity.engine.requests import PARAMETERS, Tokens, parameters_set
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario
from specparity.engine.settings import Settings
from specparity.harness.core.verdicts import Unsupported

if TYPE_CHECKING:
    pass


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


_FOR_EVENT = {Abort: Feature.ABORT, Evict: Feature.EVICT, LoadAdapter: Feature.LORA}


def features_needed(settings: Settings, scenario: Scenario) -> Iterator[Feature]:
    yield from (_FOR_EVENT[type(event)] for event in scenario.events if type(event) in _FOR_EVENT)
    if settings.graphs:
        yield Feature.GRAPHS
    for request in scenario.requests:
        parameters = (PARAMETERS[name] for name in parameters_set(request))
        asked = {one.feature for one in parameters if not (one.only_when_sampling and request.sampling.greedy)}
        yield from (feature for feature in Feature if feature in asked)


def check_offered(info: EngineInfo, features: Iterable[Feature]) -> None:
    for feature in features:
        if feature not in info.features:
            if feature is Feature.ORACLE:
                raise Unsupported("the oracle needs the bundled models, which `specparity models DIR` writes")
            hint = f"; it needs {info.hints[feature]}" if feature in info.hints else ""
            raise Unsupported(f"{info.name} does not offer {feature.replace('_', ' ')}{hint}")
