"""The adapter for an outside engine: the baseline when `drafter` is None, and else the candidate."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from specparity.engine.errors import insist
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.adapters.calls import Refused
from specparity.harness.adapters.protocol import EngineInfo, Feature, Run
from specparity.harness.outside.baseline import BaselineReference
from specparity.harness.outside.player import play
from specparity.harness.outside.stage import Stage
from specparity.harness.verdicts import EngineError, Unsupported

_CANDIDATE_ALONE = frozenset({Feature.ACCEPTANCE, Feature.PREFIX_CACHE, Feature.ABORT, Feature.GRAPHS})


def refuse_different_models(first: EngineInfo, second: EngineInfo, name: str) -> None:
    for key in sorted(first.identity.keys() & second.identity.keys()):
        ours, theirs = first.identity[key], second.identity[key]
        insist(ours == theirs, f"the {name} and the candidate are different models: {key} is {ours} and {theirs}")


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
        self._baseline_runs: dict[tuple[bool, Scenario], Run] = {}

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
        outputs = play(guard, scenario, settings.prefix_cache, guard.generate)
        return Run(guard.client.effective(settings), scenario, outputs)

    def _baseline(self, settings: Settings, scenario: Scenario) -> Run:
        key = settings.prefix_cache, scenario
        if key not in self._baseline_runs:
            try:
                outputs = play(self._stage.baseline(), scenario, settings.prefix_cache, self._reference.generate)
            except Refused as error:
                raise Unsupported(f"it is refused without speculation too: {str(error).splitlines()[0]}") from error
            self._baseline_runs[key] = Run(settings, scenario, outputs)
        return replace(self._baseline_runs[key], settings=settings)
