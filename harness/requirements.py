"""What a run needs from an engine, and what must then be seen to have happened."""

from collections.abc import Iterable, Iterator

from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario
from specparity.engine.settings import Settings
from specparity.harness.adapters.protocol import EngineInfo, Feature
from specparity.harness.evidence import Evidence
from specparity.harness.verdicts import Unsupported

_FOR_EVENT = {Abort: Feature.ABORT, Evict: Feature.EVICT, LoadAdapter: Feature.LORA}


def features_needed(settings: Settings, scenario: Scenario) -> Iterator[Feature]:
    yield from (_FOR_EVENT[type(event)] for event in scenario.events if type(event) in _FOR_EVENT)
    if settings.graphs:
        yield Feature.GRAPHS
    for request in scenario.requests:
        asked = {
            Feature.STOP_TOKENS: request.stop_tokens,
            Feature.STOP_STRINGS: request.stop_strings,
            Feature.LOGPROBS: request.logprobs is not None,
            Feature.PROMPT_LOGPROBS: request.prompt_logprobs,
            Feature.SAMPLING: not request.sampling.greedy,
            Feature.SEED: request.sampling.seed is not None,
            Feature.SCRIPTED_DRAWS: request.sampling.draws,
            Feature.PENALTIES: request.sampling.penalized,
            Feature.CONSTRAINTS: request.constraint,
        }
        yield from (feature for feature, wanted in asked.items() if wanted)


def check_offered(info: EngineInfo, features: Iterable[Feature]) -> None:
    for feature in features:
        if feature not in info.features:
            if feature is Feature.ORACLE:
                raise Unsupported("the oracle needs the bundled models, which `specparity models DIR` writes")
            hint = f"; it needs {info.hints[feature]}" if feature in info.hints else ""
            raise Unsupported(f"{info.name} does not offer {feature.replace('_', ' ')}{hint}")


def evidence_implied(settings: Settings) -> list[Evidence]:
    """A feature that is switched on must take effect. These show in a trace."""
    implied = {
        Evidence.REPLAYS: settings.graphs,
        Evidence.OVERLAPPED: settings.overlap,
        Evidence.CHUNKED: settings.chunk_size,
        Evidence.WARMED_UP: settings.warmup,
        Evidence.COLLECTIVES: settings.num_ranks > 1,
        Evidence.ROUTING: settings.target == "moe",
    }
    return [evidence for evidence, configured in implied.items() if configured]
