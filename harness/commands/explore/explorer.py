"""The loop of `explore`: it chooses trials that reach new combinations of behaviours, and saves those that fail."""

import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.checks.subject import Subject
from specparity.harness.commands.explore import behaviours, session
from specparity.harness.commands.explore.behaviours import Behaviours, Combination
from specparity.harness.commands.explore.scenarios import scenario_for
from specparity.harness.commands.explore.settings import SeededRandom, capacities, features, varied
from specparity.harness.core.evidence import FROM_OUTSIDE, Evidence
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import Crash, EngineError, Failure, Unsupported
from specparity.harness.judging.by_oracle import OracleSubject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.judging.narrowing import narrow
from specparity.harness.judging.trial import Trial, save_trial
from specparity.harness.reports.records import Case
from specparity.harness.workloads.builder import Builder

_CANDIDATES = 6
_SEVERAL_RANKS_ONCE_IN = 6
"""One trial in this many has several ranks, as those take several times as long."""
_NEVER_GENERATED = (
    *(Evidence.GOLDEN_TOKENS, Evidence.OPTION_CHANGED_TOKEN, Evidence.REFUSALS, Evidence.COMPARED_DRAFTS),
    *(Evidence.ATTENTION_ROWS, Evidence.IDENTICAL_ROWS, Evidence.PADDED_STEPS, Evidence.KV_POSITIONS),
    *(Evidence.STATES, Evidence.ANSWERS),
)
_OUTSIDE_ONLY = (
    *(Evidence.COUNTED_REQUESTS, Evidence.COUNTED_STEPS, Evidence.FIRM_STEPS, Evidence.GRAPHED_STEPS),
    *(Evidence.SHARED_STEPS, Evidence.LONGER_THAN_A_CHUNK, Evidence.STOPS_AFTER_DRAFTS),
)
_INSIDE_ONLY = (*FROM_OUTSIDE, Evidence.EMPTY_DRAFTS, Evidence.UNEQUAL_MATCHES, Evidence.SUPERSEDED)
_AXES_SHOWN = ("target", "drafter", "topk", "page_size", "commit_policy", "backend")


class Steering:
    """Half of the trials are new. The others put a scenario that reached a rare history under other settings."""

    def __init__(self, subject: OracleSubject, seed: int) -> None:
        self.subject, self.choose = subject, SeededRandom(seed)
        self.info = subject.driver.describe()
        self.reached: set[Combination] = set()
        self.histories: Counter[str] = Counter()
        """How many trials had each history."""
        self._kept: dict[str, list[tuple[Trial, list[Behaviours]]]] = {}
        """By history, the trials that reached something new with it."""

    def next_trial(self) -> Trial:
        """A new or a varied trial. Every trial is valid, so an engine that refuses one is wrong."""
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

    def note(self, trial: Trial, run: JudgedRun) -> set[Combination]:
        """Records a run, and returns all the combinations that it reached."""
        requests = behaviours.of_requests(run)
        reached = behaviours.combined(trial.settings, requests)
        self.histories.update({history for history, *_ in reached})
        for history in sorted({history for history, *_ in reached - self.reached}):
            self._kept.setdefault(history, []).append((trial, requests))
        self.reached |= reached
        return reached


@dataclass(frozen=True)
class ExploreLimits:
    scenarios: int | None
    shrink_seconds: float
    keep_going: bool
    out: Path


@dataclass
class Tally:
    scenarios: int = 0
    tokens: int = 0
    exercised: Counter[str] = field(default_factory=Counter)
    """For each kind of evidence, the scenarios that passed and showed it."""
    axes: dict[str, Counter[str]] = field(default_factory=lambda: {name: Counter() for name in _AXES_SHOWN})
    causes: Counter[str] = field(default_factory=Counter)
    unjudged: int = 0
    cut_short: str = ""
    """Why a run on servers could not go on."""

    def note(self, settings: Settings, tokens: int, evidence: Counter[str]) -> None:
        """Counts a scenario that passed."""
        self.tokens += tokens
        self.exercised.update((+evidence).keys())
        for name, counts in self.axes.items():
            counts[str(getattr(settings, name))] += 1

    def lines(self) -> Iterator[str]:
        for name, counts in self.axes.items():
            yield f"{name}: " + ", ".join(f"{value} ({count:,})" for value, count in counts.most_common())
        yield "scenarios with:"
        yield from (f"{count:>8,}  {name}" for name, count in self.exercised.most_common())

    def not_exercised(self, observe: str) -> list[Evidence]:
        impossible = (*_NEVER_GENERATED, *(_OUTSIDE_ONLY if observe == "trace" else _INSIDE_ONLY))
        return [one for one in Evidence if not self.exercised[one] and one not in impossible]


def _cause(error: Exception) -> str:
    """The key by which failures are grouped. Without a finding it is the error's type, as messages vary."""
    if isinstance(error, Failure | Crash):
        return error.finding.title
    return "refused" if isinstance(error, InputError) else type(error.__cause__ or error).__name__


class Explorer:
    def __init__(self, subject: Subject, limits: ExploreLimits, on_failure: Callable[[Case], None]) -> None:
        assert isinstance(subject, OracleSubject)
        self.subject, self.limits, self.on_failure = subject, limits, on_failure
        self.play, self.tally = CaseRunner(subject).judged, Tally()
        self.steering = Steering(subject, subject.options.seed)

    def explore(self, deadline: float, on_scenario: Callable[[Tally], None]) -> None:
        self.check_flags()
        while True:
            self.judge(self.steering.next_trial())
            on_scenario(self.tally)
            stopped = self.tally.causes and not self.limits.keep_going
            if stopped or self.tally.scenarios == self.limits.scenarios or time.monotonic() >= deadline:
                return

    def check_flags(self) -> None:
        """Plays one token, so that bad flags are refused as the user's input. Later refusals are failures."""
        with suppress(EngineError):
            self.subject.driver.run(self.subject.settings, Scenario.together(Request("first", (3,), 1)))

    def judge(self, trial: Trial) -> None:
        tally = self.tally
        tally.scenarios += 1
        try:
            run = trial.examine(self.play)
        except Unsupported:
            tally.unjudged += 1
            return
        except Exception as error:
            tally.causes[_cause(error)] += 1
            if tally.causes[_cause(error)] == 1:
                self.on_failure(self.saved(trial, error))
            return
        self.steering.note(trial, run)
        tally.note(trial.settings, sum(len(output.tokens) for output in run.outputs.values()), run.evidence)

    def saved(self, trial: Trial, error: Exception) -> Case:
        """Saves and shrinks a failing trial. It is saved first, so that an interruption loses nothing."""
        refused = isinstance(error, InputError)
        error = EngineError(f"the engine refused a valid scenario: {error}") if refused else error
        path = save_trial(trial, str(error).partition("\n")[0], self.limits.out)
        if self.limits.shrink_seconds and not refused:
            narrowed, whole = narrow(trial, error, self.play, self.limits.shrink_seconds), path
            error = narrowed.error
            error.add_note(narrowed.summary)
            path = save_trial(narrowed.trial, narrowed.note, self.limits.out)
            if path != whole:
                whole.unlink(missing_ok=True)
        return session.failed(path, error, self.subject.options)

    def coverage(self) -> Iterator[str]:
        tally, steering = self.tally, self.steering
        yield from tally.lines()
        yield "scenarios with a request that:"
        yield from (f"{count:>8,}  {name}" for name, count in steering.histories.most_common())
        yield f"{counted(len(steering.reached), 'combination')} of such a history with up to two features"
        if never := tally.not_exercised(self.subject.options.observe):
            yield textwrap.fill("never exercised: " + "; ".join(never), 120, subsequent_indent="  ")
        if tally.unjudged:
            count = counted(tally.unjudged, "scenario")
            yield f"not judged: {count} in which a near-tie in routing explains a difference"
