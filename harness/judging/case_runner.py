"""Running scenarios for one case: every run is judged, and all that it showed goes into the case's ledger."""

import hashlib
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache

from specparity.engine.requests import Output
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.checks.asserts.same import assert_company_costs_nothing
from specparity.harness.checks.judge import judge
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.checks.outputs.tokens import WRONG_TOKEN
from specparity.harness.checks.subject import Subject
from specparity.harness.core.evidence import (
    COUNTED_BY_SERVERS,
    FROM_OUTSIDE,
    NOT_JUDGED,
    NOT_SEEN,
    OF_DRAFTING,
    Evidence,
    evidence_implied,
)
from specparity.harness.core.features import Feature, check_offered, features_needed
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import REACH, EngineError, Failure, Ledger, NotExercised
from specparity.harness.judging import narrowing, server_narrowing
from specparity.harness.judging.narrowing import explain, narrow
from specparity.harness.judging.server_narrowing import ServerNarrowing
from specparity.harness.judging.trial import Trial, compare_with_bare

_BASELINES_KEPT = 24


class CaseRunner:
    """Plays and judges the runs of all cases in one process. It plays each baseline run only once."""

    def __init__(self, subject: Subject, options: Options | None = None) -> None:
        self.subject, self.options = subject, options or Options()
        self._baseline = lru_cache(_BASELINES_KEPT)(self.judged)
        self._alone: Callable[[Settings, Scenario], Output] = cache(
            lambda settings, scenario: subject.driver.run(settings, scenario).outputs["alone"]
        )

    @property
    def takes_speculation_on_trust(self) -> bool:
        """Whether `--assume-speculation` applies. It does not for an engine that reports its acceptance."""
        return self.options.assume_speculation and Feature.ACCEPTANCE not in self.subject.driver.describe().features

    def baseline(self, ledger: Ledger, settings: Settings, scenario: Scenario) -> JudgedRun:
        try:
            run = self._baseline(settings, scenario, patient=ledger.patient and settings.drafter is not None)
        except Failure as failure:
            has_oracle = Feature.ORACLE in self.subject.driver.describe().features
            own_reference = not (settings.drafter or has_oracle or self.options.recording)
            if own_reference and failure.finding.claim == WRONG_TOKEN:
                raise NotExercised("the baseline is too noisy to judge: its tokens contradict its scores") from failure
            raise
        ledger.wrong_counts = ledger.wrong_counts or run.wrong_counts
        # Its counts can fail the case, so a difference that noise excused there leaves the case in doubt.
        ledger.within_noise |= run.within_noise and bool(run.evidence[Evidence.COUNTED_STEPS])
        return run

    def judged(
        self, settings: Settings, scenario: Scenario, ledger: Ledger | None = None, patient: bool = False
    ) -> JudgedRun:
        try:
            run = self._judged(settings, scenario, ledger, patient and not self.options.narrows)
            if self.options.narrows:
                compare_with_bare(run, self._judged)
        except (Failure, EngineError) as error:
            if self.options.narrows:
                self._explain(Trial(settings, scenario), error)
            raise
        return run

    def _explain(self, trial: Trial, error: Exception) -> None:
        """Other cases share a server, so its settings are left as they are, and it is not crashed again."""
        server = ServerNarrowing(lambda one: self._judged(one.settings, one.scenario), {})
        if not self.options.outside:
            narrowed = narrow(trial, error, self._judged, narrowing.SECONDS)
        elif isinstance(error, Failure):
            narrowed = server.narrow(trial, error, server_narrowing.SECONDS)
        else:
            narrowed = server.as_it_is(trial, error)
        explain(narrowed, trial, error, self.options)

    def _judged(
        self, settings: Settings, scenario: Scenario, ledger: Ledger | None = None, patient: bool = False
    ) -> JudgedRun:
        check_offered(self.subject.driver.describe(), features_needed(settings, scenario))
        run = self.subject.driver.run(settings, scenario)
        if ledger:
            _tally(ledger, run)
        return judge(self.subject, run, patient)

    def candidate(self, ledger: Ledger, settings: Settings, scenario: Scenario) -> JudgedRun:
        if settings.drafter:
            ledger.required.append(Evidence.ACCEPTED_DRAFTS)
        if self.takes_speculation_on_trust:
            ledger.trusted = OF_DRAFTING
        run = self.judged(settings, scenario, ledger, ledger.patient)
        run.ledger, ledger.wrong_counts = ledger, ledger.wrong_counts or run.wrong_counts
        ledger.evidence.update(+run.evidence)
        ledger.within_noise |= run.within_noise
        if run.trace:
            ledger.required += evidence_implied(settings)
            return run
        _note_what_is_unseen(ledger, run, evidence_implied(settings))
        if run.played.unprobed:
            ledger.stand_ins["trees, KV and replays"] = f"{NOT_SEEN} ({run.played.unprobed})"
        ledger.stand_ins |= dict.fromkeys(sorted(run.unseen), NOT_SEEN)
        ledger.choices |= run.choices
        if own := ", ".join(f"{name}={value}" for name, value in run.played.acceptance_settings.items()):
            ledger.stand_ins["acceptance"] = f"{NOT_JUDGED} {own}"
        elif settings.drafter and run.drafter is None:
            assert_company_costs_nothing(run, self._alone)
        return run


def _note_what_is_unseen(ledger: Ledger, run: JudgedRun, implied: list[Evidence]) -> None:
    """Requires evidence for each setting that the server has a counter for, and notes the others as not seen."""
    counters, hint = run.played.counters, run.info.hints.get(Feature.GRAPHS)
    ledger.evidence.update(dict.fromkeys(counters, 0))
    ledger.uncounted = {
        name: f"{run.info.name} does not count them"
        + (f"; it needs {hint}" if hint and name is Evidence.GRAPHED_STEPS else "")
        for name in COUNTED_BY_SERVERS
        if name not in counters
    }
    for name in implied:
        if all(one in counters for one in FROM_OUTSIDE[name]):
            ledger.required.append(name)
        else:
            ledger.stand_ins[name] = NOT_SEEN


def _tally(ledger: Ledger, run: Run) -> None:
    """Adds a run's counts and digest to the ledger. It comes before judging, so that a failing case has them too."""
    greedy = []
    for request in (request for request in run.scenario.requests if request.id in run.outputs):
        output = run.outputs[request.id]
        ledger.tokens_compared += len(output.tokens)
        sizes = len(request.prompt), len(output.tokens), run.most_at_once
        ledger.reach |= Counter(dict(zip(REACH, sizes, strict=True)))
        if output.cached_tokens is not None:
            ledger.prompt_tokens += len(request.prompt)
            ledger.cached_tokens += output.cached_tokens
        # Unseeded samples differ from run to run, and so does their acceptance.
        if output.acceptance and request.sampling.repeatable:
            ledger.accepted += output.acceptance.accepted
            ledger.drafted += output.acceptance.drafted or 0
            ledger.accept_lengths.update(output.acceptance.steps_by_count)
        if request.sampling.greedy and output.finish_reason != "abort":
            greedy.append((request.id, output.tokens))
    ledger.outputs.append(hashlib.sha256(repr(greedy).encode()).hexdigest()[:16])
