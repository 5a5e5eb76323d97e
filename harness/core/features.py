"""What an engine offers, and what a run needs from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from specparity.engine.requests import PARAMETERS, Tokens, parameters_set
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario, Upkeep
from specparity.engine.settings import Settings
from specparity.harness.core.verdicts import Unsupported

BLANK_FIRST_EMBEDDING, QUERY_BEFORE_ROOT = "blank_first_embedding", "query_before_root"
"""The values of `EngineInfo.head_conventions`."""
REPETITION_SKIPS_PROMPT, REPETITION_LAST = "repetition_skips_prompt", "repetition_last"
"""The values of `EngineInfo.penalty_conventions`."""


class Feature(StrEnum):
    """Something that an engine can do or show. A case that needs one which the engine lacks is `unsupported`."""

    TRACE = "trace"
    """Its runs have a `Trace`. Only the reference engine has this."""
    ORACLE = "oracle"
    """The oracle reads the engine's checkpoints. specparity sets this, and a client does not."""
    ACCEPTANCE = "acceptance"
    """It fills `Output.acceptance`. Without it, nothing shows that it speculates: see `--assume-speculation`."""
    TREES = "trees"
    """It drafts with `topk` above 1. A client need not list this: a server's flags decide it."""
    GRAPHS = "graphs"
    """It can replay CUDA graphs. `Client.passes` shows that it did."""
    LORA = "lora"
    """It applies `Call.adapter`, one of `EngineInfo.adapters`."""
    PREFIX_CACHE = "prefix_cache"
    """It reuses prefixes as `Call.cache` allows, and fills `Output.cached_tokens`."""
    EVICT = "evict"
    """It obeys `Evict`. Only the reference engine has this."""
    ABORT = "abort"
    """Its client implements `Client.abandon`."""
    STOP_TOKENS = "stop_tokens"
    """It obeys `Request.stop_tokens`."""
    STOP_STRINGS = "stop_strings"
    """It obeys `Request.stop_strings`."""
    LOGPROBS = "logprobs"
    """It fills `Output.logprobs` and `Output.top_logprobs`. Without them, outputs must equal the baseline's."""
    PROMPT_LOGPROBS = "prompt_logprobs"
    """It fills `Output.prompt_logprobs`."""
    SAMPLING = "sampling"
    """It obeys `temperature`, `top_k` and `top_p`."""
    SEED = "seed"
    """The same `Sampling.seed` gives the same sample."""
    SCRIPTED_DRAWS = "scripted_draws"
    """It takes its random numbers from `Sampling.draws`. Only the reference engine has this."""
    PENALTIES = "penalties"
    """It obeys the repetition, frequency and presence penalties."""
    CONSTRAINTS = "constraints"
    """It obeys `Request.constraint`."""
    ROUTES = "routes"
    """Its client implements `Client.answer`: chats, streams, several choices and structured output."""
    UPKEEP = "upkeep"
    """Its client implements `Client.upkeep` for the kinds in `EngineInfo.upkeep`."""


@dataclass(frozen=True)
class EngineInfo:
    """What an engine is and offers, as `Client.describe` returns it."""

    name: str
    """The engine's name, for messages and reports."""
    version: str
    """Its release, for reports."""
    model: str
    """The name of the model that it serves, for reports."""
    features: frozenset[Feature]
    """What it offers. Each feature that is listed must work."""
    precision: str | None = None
    """Such as `float32`, `bf16`, `fp8` or `Q4_K_M`. It decides the noise allowed. None is taken as bfloat16."""
    eos_tokens: Tokens = ()
    """The tokens that end an output. An output that stops at any other is reported as wrong."""
    hints: Mapping[Feature, str] = field(default_factory=dict)
    """For a feature that is missing, the flag that would supply it."""
    adapters: tuple[str, ...] = ()
    """The LoRA adapters that it serves, by the names that `Call.adapter` and `LoadAdapter.source` take."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The engine's own generation options, each with a JSON value worth trying."""
    identity: Mapping[str, str] = field(default_factory=dict)
    """Facts about its model, such as its size. A baseline and a candidate that disagree on an entry are refused."""
    vocab_size: int | None = None
    """Token ids lie below this."""
    context: int | None = None
    """The most tokens of one request, prompt and output together."""
    device: str | None = None
    """Where the engine says that it runs, such as `cuda`."""
    logprobs_after_penalties: bool = False
    """Set this if its logprobs are taken after the penalties, and not from the model's own logits."""
    clips_last_step: bool = False
    """Set this if its last step drafts, or counts accepted drafts, only up to `max_new_tokens`."""
    drafts_in_first_pass: bool = False
    """Set this if it verifies drafts in the pass over the prompt, and counts that pass as a step."""
    head_conventions: frozenset[str] = frozenset()
    """Where it runs a head otherwise than the head's makers, by design. The oracle then does the same.

    `blank_first_embedding`: the MTP head of DeepSeek and GLM reads zeros for the embedding at position 0.
    `query_before_root`: Gemma's assistant asks from the last cached position, and not from the root's.
    """
    boundaries: Mapping[str, int] = field(default_factory=dict)
    """Lengths in tokens at which it works differently, by name, such as `block`, `chunk` or `window`."""
    batch_sizes: tuple[int, ...] = ()
    """Numbers of requests at which it works differently: the sizes of its graphs, and the most that run at once."""
    parameters: tuple[str, ...] = ()
    """The fields of a request, from its own schema or signature. Those that no case covers are reported."""
    upkeep: tuple[str, ...] = ()
    """The kinds of `Upkeep` that it offers. List none unless `Connection.may_flush` is set."""
    logprobs_after_temperature: bool = False
    """Set this if the logprobs of a sampled request are taken after its temperature, and before top-k and top-p."""
    drafts_follow_sampling: bool = False
    """Set this if a request's temperature and penalties shape its drafts too. Its counts are then not judged."""
    penalty_conventions: frozenset[str] = frozenset()
    """Where its penalties differ from those of `Sampling`, by design. The oracle then does the same.

    `repetition_skips_prompt`: the repetition penalty counts only the output's tokens.
    `repetition_last`: it comes after the frequency and presence penalties.
    """
    top_p_before_top_k: bool = False
    """Set this if its top-p is a share of the whole vocabulary's probability, and not of what top-k has left."""


_FOR_EVENT = {Abort: Feature.ABORT, Evict: Feature.EVICT, LoadAdapter: Feature.LORA, Upkeep: Feature.UPKEEP}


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
                raise Unsupported(
                    "the oracle needs the bundled models, which `specparity models DIR` writes, or --oracle"
                )
            hint = f"; it needs {info.hints[feature]}" if feature in info.hints else ""
            raise Unsupported(f"{info.name} does not offer {feature.replace('_', ' ')}{hint}")
