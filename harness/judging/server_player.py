"""Plays trials on a server outside pytest. Where a case would be deferred, this starts the server and waits."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.checks.asserts.caching import assert_a_repeat_hits, surely_cached
from specparity.harness.checks.judge import judge
from specparity.harness.checks.subject import Subject
from specparity.harness.clients.calls import Refused
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.queries import Query
from specparity.harness.core.features import Feature
from specparity.harness.core.options import Options
from specparity.harness.core.protocol import Run
from specparity.harness.core.verdicts import Deferred, EngineError, Failure, Finding, Ledger, NotExercised, Unsupported
from specparity.harness.drivers.served.driver import ServedDriver
from specparity.harness.judging.asking import Asker
from specparity.harness.judging.by_baseline import BaselineSubject
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.judging.server_narrowing import ServerNarrowing, plainest
from specparity.harness.judging.simplifications import FIELD, without_extras
from specparity.harness.judging.trial import Trial

T = TypeVar("T")
MOST_TURNS = 100


class ServerPlayer:
    def __init__(self, subject: Subject, options: Options) -> None:
        assert isinstance(subject.driver, ServedDriver)
        self.subject, self.driver, self.pool = subject, subject.driver, subject.driver.pool
        self.asker = Asker(subject) if isinstance(subject, BaselineSubject) else None
        self.commands: dict[str | Query, str] = {}
        """Those that the last trial sent to the candidate."""
        self._runner = CaseRunner(subject, replace(options, narrow=False, narrow_to=None))
        self._failed: WeakKeyDictionary[Exception, dict[str | Query, str]] = WeakKeyDictionary()
        config = self.pool.config
        plain = plainest(config.settings, config.axes)
        self.narrowing = ServerNarrowing(self.play, plain, self.pool.close if config.candidate.command else None)

    def fitted(self, trial: Trial) -> Trial:
        """A stored trial, on this server: it keeps only the settings that the server's command can change."""
        config = self.pool.config
        own = {name: getattr(trial.settings, name) for name in {*config.axes, "prefix_cache"}}
        return replace(trial, settings=replace(config.settings, **own))

    def least(self, settings: Settings) -> Trial:
        """A prompt of one token is an edge, at which a server that is well may still fail."""
        prompt = max(self.subject.prompts.short, key=lambda one: len(one) > 1)
        return Trial(settings, Scenario.together(Request("first", prompt, 2)))

    def answers(self, settings: Settings, or_never_did: bool = False) -> bool:
        """Whether the server is alive, or could be started again. `or_never_did` counts one whose start fails."""
        try:
            self.run(self.least(settings))
        except (EngineError, Unsupported, NotExercised):
            return or_never_did and self.pool.config.candidate.command is not None
        return True

    def commands_of(self, error: Exception) -> dict[str | Query, str]:
        """Those of the trial for which `play` raised this error."""
        return self._failed.get(error, {})

    def start(self, all_settings: Iterable[Settings]) -> None:
        """Stops the servers that are up, and starts these side by side. One that fails says so when it is used."""
        self.pool.close()
        for settings in all_settings:
            with suppress(Deferred, EngineError, Unsupported):
                self.pool.candidate(settings)
        self.pool.next_turn()

    def candidate(self, settings: Settings) -> CheckedClient:
        self.pool.forgive()
        return self._in_turns(lambda: self.pool.candidate(settings))

    def play(self, trial: Trial, ledger: Ledger | None = None) -> Ledger:
        """Raises the first finding. One about drafting alone comes last, so that it hides no wrong token."""
        ledger = ledger or Ledger()
        ledger.patient = True
        try:
            self._in_turns(partial(self._once, trial, ledger), trial)
            if ledger.wrong_counts:
                raise Failure(ledger.wrong_counts)
        except (Failure, EngineError) as error:
            if isinstance(error, Refused):
                self._excuse_refusal(trial, ledger, error)
            self._failed[error] = self.commands
            for line in self.pool.last_exceptions() if isinstance(error, EngineError) else ():
                error.add_note(f"the last exception in its log: {line}")
            raise
        return ledger

    def replay(self, trial: Trial, ledger: Ledger | None = None) -> None:
        """Plays a stored trial as often as its failure's rate asks for."""
        if not trial.plays:
            raise Unsupported("its failure shows only after many other requests; explore the server again")
        for _ in range(trial.plays):
            self.play(trial, ledger)

    def run(self, trial: Trial) -> Run:
        """Plays the scenario, and judges nothing."""
        return self._in_turns(lambda: self.driver.run(trial.settings, trial.scenario), trial)

    def seen_without_the_probe(self, trial: Trial) -> Finding | None:
        with suppress(EngineError, Unsupported, NotExercised):
            try:
                judge(self.subject, replace(self.run(trial), probed=None))
            except Failure as failure:
                return failure.finding
        return None

    def _excuse_refusal(self, trial: Trial, ledger: Ledger, refusal: Refused) -> None:
        """Raises `Unsupported` if there is no baseline, or if the server takes the trial without its own parameters."""
        if self.asker:  # Engines refuse some of those under speculation by design.
            if (rest := without_extras(trial, lambda name: name == "an option" or name.startswith(FIELD))) == trial:
                return
            self.play(rest, ledger)
        raise Unsupported(f"it is refused: {refusal}") from refusal

    def _once(self, trial: Trial, ledger: Ledger) -> None:
        if trial.scenario.requests:
            run = self._runner.candidate(ledger, trial.settings, trial.scenario)
            if Feature.PREFIX_CACHE in (info := self.pool.candidate(trial.settings).info).features:
                assert_a_repeat_hits(run, surely_cached(info))
        if trial.queries:
            if self.asker is None:
                raise Unsupported("a query in text needs a running baseline")
            self.asker.candidate(ledger, trial.settings, *trial.queries)

    def _in_turns(self, work: Callable[[], T], trial: Trial | None = None) -> T:
        if trial:
            self.commands = {}
            self.candidate(trial.settings).commands = self.commands
            self.driver.forget_runs()
        for _ in range(MOST_TURNS):
            self.driver.begin_case("")
            try:
                return work()
            except Deferred:
                self.pool.next_turn()
        raise NotExercised(f"its servers were still not up after {MOST_TURNS} turns")
