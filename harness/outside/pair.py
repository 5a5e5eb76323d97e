"""The adapter for an outside engine: the baseline when `drafter` is None, and else the candidate."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from specparity.engine.errors import insist
from specparity.engine.requests import Output
from specparity.engine.scenario import Abort, Scenario
from specparity.engine.settings import Settings
from specparity.harness.adapters.calls import Call, Refused
from specparity.harness.adapters.protocol import EngineInfo, Feature, Run
from specparity.harness.outside.baseline import BaselineReference
from specparity.harness.outside.player import observed, play
from specparity.harness.outside.stage import Stage
from specparity.harness.requirements import features_needed
from specparity.harness.verdicts import EngineError, NotExercised, Unsupported

_CANDIDATE_ALONE = frozenset({Feature.ACCEPTANCE, Feature.PREFIX_CACHE, Feature.ABORT, Feature.GRAPHS})


def refuse_different_models(first: EngineInfo, second: EngineInfo, name: str, aliases: Sequence[str] = ()) -> None:
    """`aliases` are the names under which the user says that the two serve one model."""
    for key in sorted(first.identity.keys() & second.identity.keys()):
        ours, theirs = first.identity[key], second.identity[key]
        message = f"the {name} and the candidate are different models: {key} is {ours} and {theirs}"
        if key == "model" and name == "baseline":
            if [ours, theirs] == [PurePath(alias).name.lower() for alias in aliases]:
                continue
            message += "; if these are names of one model, give them as each side's `model` in a --config file"
        insist(ours == theirs, message)


def common_ground(baseline: EngineInfo, candidate: EngineInfo) -> EngineInfo:
    """What the candidate offers and the baseline can judge."""
    adapters = tuple(name for name in candidate.adapters if name in baseline.adapters)
    features = candidate.features & (baseline.features | _CANDIDATE_ALONE)
    return replace(
        candidate,
        features=features if adapters else features - {Feature.LORA},
        hints={**baseline.hints, **candidate.hints},
        adapters=adapters,
        options={name: value for name, value in candidate.options.items() if name in baseline.options},
        context=min(filter(None, (baseline.context, candidate.context)), default=None),
    )


class Journal:
    """What the candidate did in a case that was then deferred. The next attempt gets the same runs, in order."""

    def __init__(self) -> None:
        self._case = ""
        self._ended: defaultdict[tuple[str, Settings, Scenario], list[Run | EngineError]] = defaultdict(list)
        self._asked: Counter[tuple[Settings, Scenario]] = Counter()

    def begin_case(self, case_id: str) -> None:
        self._case = case_id
        self._asked.clear()

    def run(self, settings: Settings, scenario: Scenario, run: Callable[[Settings, Scenario], Run]) -> Run:
        ended, number = self._ended[self._case, settings, scenario], self._asked[settings, scenario]
        if number == len(ended):
            try:
                ended.append(run(settings, scenario))
            except EngineError as error:
                ended.append(error)
        self._asked[settings, scenario] += 1
        if isinstance(result := ended[number], EngineError):
            raise result
        return result


class PairAdapter:
    def __init__(self, stage: Stage, reference: BaselineReference, info: EngineInfo) -> None:
        self.journal = Journal()
        self._stage, self._reference, self._info = stage, reference, info
        self._plays: dict[tuple[Scenario, bool], Mapping[str, Output]] = {}

    def describe(self) -> EngineInfo:
        return self._info

    def run(self, settings: Settings, scenario: Scenario) -> Run:
        if settings.drafter is None:
            return self._baseline(settings, scenario)
        try:
            if self._stage.may_defer:
                return self.journal.run(settings, scenario, self._candidate)
            return self._candidate(settings, scenario)
        except Refused:
            # It is no fault of speculation if the baseline refuses the same requests.
            self._baseline(settings.as_plain(), scenario)
            raise

    def close(self) -> None:
        self._stage.close()

    def _candidate(self, settings: Settings, scenario: Scenario) -> Run:
        guard = self._stage.candidate(settings)
        effective = self._stage.took_effect(guard, settings)
        return observed(guard, settings, effective, scenario)

    def _baseline(self, settings: Settings, scenario: Scenario) -> Run:
        """Without a prefix cache, a request's output depends on the request alone, and the reference may know it."""
        try:
            if settings.prefix_cache or any(isinstance(event, Abort) for event in scenario.events):
                return Run(settings, scenario, self._played(settings, scenario))
            calls = (Call(request, adapter) for request, adapter in scenario.submissions())
            return Run(settings, scenario, {call.request.id: self._reference.generate(call) for call in calls})
        except Refused as error:
            reason = f"it is refused without speculation too: {str(error).splitlines()[0]}"
            options = (name for request in scenario.requests for name, _ in request.options)
            if listed := ", ".join(dict.fromkeys((*features_needed(settings, scenario), *options))):
                raise NotExercised(f"{listed} went unjudged, although the adapter lists it: {reason}") from error
            raise Unsupported(reason) from error

    def _played(self, settings: Settings, scenario: Scenario) -> Mapping[str, Output]:
        if (key := (scenario, settings.prefix_cache)) not in self._plays:
            self._plays[key] = play(self._stage.baseline(), settings, scenario).outputs
        return self._plays[key]
