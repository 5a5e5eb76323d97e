"""Choosing the next trial by the combinations of behaviours that no earlier one has reached."""

from collections import Counter
from contextlib import suppress

from specparity.engine.errors import InputError
from specparity.engine.settings import Settings
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.exploring import behaviours
from specparity.harness.exploring.behaviours import Behaviours, Combination
from specparity.harness.exploring.choices import Choices
from specparity.harness.exploring.scenarios import scenario_for
from specparity.harness.exploring.settings import capacities, features, varied
from specparity.harness.exploring.trials import Trial
from specparity.harness.inside import ReferenceSubject
from specparity.harness.workloads.builder import Builder

_CANDIDATES = 6
_SEVERAL_RANKS_ONCE_IN = 6
"""They take several times as long."""


class Steering:
    """Half of the trials are new. The others put a scenario that reached a rare history under other settings."""

    def __init__(self, subject: ReferenceSubject, seed: int) -> None:
        self.subject, self.choose = subject, Choices(seed)
        self.info = subject.adapter.describe()
        self.reached: set[Combination] = set()
        self.histories: Counter[str] = Counter()
        """How many trials had each."""
        self._kept: dict[str, list[tuple[Trial, list[Behaviours]]]] = {}
        """By history, the trials that reached something new with it."""

    def next_trial(self) -> Trial:
        """Every trial is valid, so an engine that refuses one is wrong."""
        choose = self.choose
        if self._kept and choose.one_in(2):
            rarest = sorted(self._kept, key=lambda history: (self.histories[history], history))[:4]
            parent, requests = choose.among(self._kept[choose.among(rarest)])
            settings = self._most_promising(requests, parent.settings)
            return Trial(capacities(choose, settings, parent.scenario, like=parent.settings), parent.scenario)
        settings = self._most_promising([frozenset({"decoded", "hit", "resumed"})], None)
        make = Builder(self.subject.prompts, self.info, self.subject.decode, settings.drafter)
        scenario = scenario_for(choose, settings, make, self.subject.oracle(settings).generate)
        return Trial(capacities(choose, settings, scenario), scenario)

    def _most_promising(self, requests: list[Behaviours], parent: Settings | None) -> Settings:
        """Of a few candidates, the settings under which these requests would reach the most that is new."""
        options, usual = self.subject.options, self.subject.settings
        backends = (usual.backend,) if options.backend or options.attention else (*[usual.backend] * 3, "fused")
        several_ranks, candidates = self.choose.one_in(_SEVERAL_RANKS_ONCE_IN), list[Settings]()
        while len(candidates) < _CANDIDATES:
            fresh = features(self.choose, usual, backends, several_ranks)
            with suppress(InputError):
                candidates.append(varied(self.choose, parent, fresh) if parent else fresh)
        return max(candidates, key=lambda settings: len(behaviours.combined(settings, requests) - self.reached))

    def note(self, trial: Trial, run: Inquiry) -> set[Combination]:
        """Returns all that the run reached."""
        requests = behaviours.of_requests(run)
        reached = behaviours.combined(trial.settings, requests)
        self.histories.update({history for history, *_ in reached})
        for history in sorted({history for history, *_ in reached - self.reached}):
            self._kept.setdefault(history, []).append((trial, requests))
        self.reached |= reached
        return reached
