"""Running scenarios for one case: every run is judged, and all that it showed goes into the case's ledger."""

import hashlib
from collections.abc import Callable, Hashable
from functools import lru_cache

from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.adapters.protocol import Feature
from specparity.harness.checks.inquiry import Inquiry
from specparity.harness.checks.judging import judge
from specparity.harness.checks.regrets import Choice
from specparity.harness.evidence import Evidence
from specparity.harness.exploring.narrowing import explain
from specparity.harness.exploring.trials import Trial
from specparity.harness.options import Options
from specparity.harness.requirements import check_offered, evidence_implied, features_needed
from specparity.harness.subject import Subject
from specparity.harness.verdicts import EngineError, Failure, Ledger

_BASELINES_KEPT = 24


class Examiner:
    """One for each process. It computes a baseline once, however many cases compare with it."""

    def __init__(self, subject: Subject, options: Options | None = None) -> None:
        self.subject, self.options = subject, options or Options()
        self.baseline: Callable[[Settings, Scenario], Inquiry] = lru_cache(_BASELINES_KEPT)(self.judged)
        self.choices: dict[Hashable, Choice] = {}
        """Those of every run so far that showed no trace."""

    @property
    def takes_speculation_on_trust(self) -> bool:
        """An engine that reports its acceptance is believed, whatever the user assumes."""
        return self.options.assume_speculation and Feature.ACCEPTANCE not in self.subject.adapter.describe().features

    def judged(self, settings: Settings, scenario: Scenario) -> Inquiry:
        if not self.options.narrows:
            return self._judged(settings, scenario)
        trial = Trial(settings, scenario)
        try:
            return trial.examine(self._judged)
        except (Failure, EngineError) as error:
            explain(trial, error, self._judged, self.options)
            raise

    def _judged(self, settings: Settings, scenario: Scenario) -> Inquiry:
        check_offered(self.subject.adapter.describe(), features_needed(settings, scenario))
        return judge(self.subject, self.subject.adapter.run(settings, scenario))

    def candidate(self, ledger: Ledger, settings: Settings, scenario: Scenario) -> Inquiry:
        if settings.drafter and not self.takes_speculation_on_trust:
            ledger.required.append(Evidence.ACCEPTED_DRAFTS)
        run = self.judged(settings, scenario)
        ledger.required += evidence_implied(settings) if run.trace else ()
        ledger.evidence += run.evidence
        ledger.within_noise |= run.within_noise
        run.ledger = ledger
        self.choices |= {} if run.trace else run.choices
        _tally(ledger, run)
        return run


def _tally(ledger: Ledger, run: Inquiry) -> None:
    greedy = []
    for story in run.stories.values():
        output = story.output
        ledger.tokens_compared += len(output.tokens)
        if output.cached_tokens is not None:
            ledger.prompt_tokens += len(story.request.prompt)
            ledger.cached_tokens += output.cached_tokens
        # Unseeded samples differ from run to run, and so does their acceptance.
        if output.acceptance and story.repeatable:
            ledger.accepted += output.acceptance.accepted
            ledger.drafted += output.acceptance.drafted or 0
            ledger.accept_lengths.update(
                output.acceptance.per_step or dict(enumerate(output.acceptance.histogram or ()))
            )
        if story.request.sampling.greedy and output.finish_reason != "abort":
            greedy.append((story.request.id, output.tokens))
    ledger.outputs.append(hashlib.sha256(repr(greedy).encode()).hexdigest()[:16])
