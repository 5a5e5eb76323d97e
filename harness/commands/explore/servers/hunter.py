"""The loop of `explore` on servers: it starts some, gives each a number of trials, and narrows what fails."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from specparity.engine.requests import Output
from specparity.engine.settings import Settings
from specparity.harness.commands.explore import session
from specparity.harness.commands.explore.explorer import ExploreLimits, Tally
from specparity.harness.commands.explore.servers.known import Known
from specparity.harness.commands.explore.servers.reproduction import write_reproduction
from specparity.harness.commands.explore.servers.starts import Starts
from specparity.harness.commands.explore.servers.trials import Trials
from specparity.harness.commands.explore.settings import SeededRandom
from specparity.harness.core.options import Options
from specparity.harness.core.text import counted, one_line
from specparity.harness.core.tolerance import loss_limit
from specparity.harness.core.verdicts import EngineError, Failure, Finding, NotExercised, Phase, Unsupported
from specparity.harness.judging.server_narrowing import cause
from specparity.harness.judging.server_player import ServerPlayer
from specparity.harness.judging.simplifications import with_only
from specparity.harness.judging.trial import Trial, save_trial
from specparity.harness.reports.records import Case

PER_START = 20
"""Trials for each start of a server, and between two canaries."""
MOST_ALIKE = 3
"""After so many findings with one claim, the next are only counted."""
MOST_DUDS = 20
"""So many starts in a row on which nothing is judged end the run."""
_UNJUDGED = (Unsupported, NotExercised)


class _Over(Exception):
    """Time is up, or the run has what it came for."""


class Hunter:
    def __init__(
        self, player: ServerPlayer, options: Options, limits: ExploreLimits, on_failure: Callable[[Case], None]
    ) -> None:
        self.player, self.options, self.limits, self.on_failure = player, options, limits, on_failure
        config, self._choose = player.pool.config, SeededRandom(options.seed)
        self.known: list[Known] = []
        self._starts = Starts(config, self._choose, lambda one: any(bug.comes_with(one) for bug in self.known))
        self.tally = Tally(axes={name: Counter() for name in self._starts.values})
        self.met: Counter[str] = Counter()
        """The trials that met each known bug."""
        self.unjudged: Counter[str] = Counter()
        self.earlier: list[str] = []
        """What became of the findings of an earlier run."""
        self._crashes: list[Known] = []
        """The known bugs that have ended a server. Later trials keep clear of them, since each costs a start."""
        self._alike: Counter[str] = Counter()
        self._canary: Output | None = None
        self._deadline = 0.0

    def recall(self, trials: Iterable[tuple[Path, Trial]]) -> None:
        """Plays an earlier run's findings. Those that still fail are known from here on."""
        for path, trial in trials:
            try:
                self.player.replay(trial := self.player.fitted(trial))
                self.earlier.append(f"no longer fails: {path}")
            except _UNJUDGED as reason:
                self.earlier.append(f"not judged: {path}: {_brief(reason)}")
            except (Failure, EngineError) as error:
                if cause(error) != trial.cause:
                    self.earlier.append(f"fails in another way: {path}")
                    self._settle(trial, error)
                    continue
                self.earlier.append(f"still fails: {path}: {cause(error)}")
                save_trial(trial, str(error).partition("\n")[0], self.limits.out)
                self.known.append(Known.found(self.player.narrowing.as_it_is(trial, error), f"known: {path}"))

    def explore(self, deadline: float, on_scenario: Callable[[Tally], None]) -> None:
        self._deadline, duds = deadline, 0
        with suppress(_Over):
            if self.tally.causes:
                self._stop_if_done()
            while duds < MOST_DUDS:
                before = self.tally.tokens
                self._round(on_scenario)
                duds = 0 if self.tally.tokens > before else duds + 1
            self.tally.cut_short = f"nothing could be judged in {MOST_DUDS} rounds"

    def _round(self, on_scenario: Callable[[Tally], None]) -> None:
        """A narrowing ends the round, since it has put other servers in the place of these."""
        drawn = self._starts.draw(self.player.pool.room)
        if self._starts.values:
            self.player.start(drawn)
        live: dict[Settings, Trials] = {}
        for number in range(PER_START):
            for settings in drawn if number == 0 else list(live):
                findings = self._alike.total()
                if not self._step(settings, live):
                    live.pop(settings, None)
                on_scenario(self.tally)
                self._stop_if_done()
                if self._alike.total() > findings and self._starts.values and self.limits.shrink_seconds:
                    return
            if not self._starts.values:
                if not live:
                    self.tally.cut_short = "the server no longer answers"
                    raise _Over
                if number == 0:
                    self._watch_canary(live[drawn[0]].canary)

    def _stop_if_done(self) -> None:
        stopped = self.tally.causes and not self.limits.keep_going
        if stopped or self.tally.scenarios == self.limits.scenarios or time.monotonic() >= self._deadline:
            raise _Over

    def _step(self, settings: Settings, live: dict[Settings, Trials]) -> bool:
        """Draws a trial and judges it. False if the server is of no further use."""
        self.tally.scenarios += 1
        trial = self.player.least(settings)
        try:
            if settings not in live:
                self.player.run(trial)
                live[settings] = Trials(self.player, settings, self._choose)
            trial = live[settings].draw()
            for bug in self._crashes:
                trial = (bug.fits(trial) and bug.avoided(trial)) or trial
            try:
                self._judge(trial)
            except _UNJUDGED as reason:  # One parameter that it lacks should not cost the rest of the trial.
                if (plain := with_only(trial, None)) == trial:
                    raise
                self.unjudged[_brief(reason)] += 1
                self._judge(trial := plain)
        except _UNJUDGED as reason:
            self.tally.unjudged += 1
            self.unjudged[_brief(reason)] += 1
        except (Failure, EngineError) as error:
            self._settle(trial, error)
            return settings in live and (isinstance(error, Failure) or self.player.answers(settings))
        return settings in live

    def _judge(self, trial: Trial) -> None:
        ledger = self.player.play(trial)
        self.tally.note(trial.settings, ledger.tokens_compared, ledger.evidence)

    def _settle(self, trial: Trial, error: Exception) -> None:
        """A trial that meets a known bug is played again without what that needs, so that it hides no other."""
        while bug := next((one for one in self.known if one.explains(trial, error)), None):
            self.met[bug.label] += 1
            if isinstance(error, EngineError) and bug not in self._crashes:
                self._crashes.append(bug)
            if (rest := bug.avoided(trial)) is None:
                return
            try:
                self._judge(trial := rest)
                return
            except _UNJUDGED:
                return
            except (Failure, EngineError) as other:
                error = other
        self.tally.causes[cause(error)] += 1
        if self._alike[cause(error)] < MOST_ALIKE:
            self._alike[cause(error)] += 1
            self._report(trial, error, self.limits.shrink_seconds)

    def _report(self, trial: Trial, error: Exception, seconds: float) -> None:
        """It is saved before it is narrowed, so that an interruption loses nothing."""
        narrowing, commands = self.player.narrowing, self.player.commands
        narrowed = narrowing.as_it_is(trial, error)
        whole = save_trial(narrowed.trial, narrowed.note, self.limits.out)
        if seconds and self.player.answers(trial.settings, or_never_did=True):
            narrowed = narrowing.narrow(trial, error, seconds)
            commands = self.player.commands_of(narrowed.error) or commands
        path = save_trial(narrowed.trial, narrowed.note, self.limits.out)
        if path != whole:
            whole.unlink(missing_ok=True)
        folder = write_reproduction(path.with_suffix(""), narrowed, commands, self.player)
        self.known.append(Known.found(narrowed, f"found in this run: {path}"))
        narrowed.error.add_note(f"{narrowed.summary}\nto see it without specparity: {folder}")
        self.on_failure(session.failed(path, narrowed.error, self.options))

    def _watch_canary(self, trial: Trial) -> None:
        """On a server that keeps running, one request must go on getting as many drafts accepted as at first."""
        with suppress(*_UNJUDGED, EngineError):  # The next trial will meet the same.
            (output,) = self.player.run(trial).outputs.values()
            first = self._canary = self._canary or output
            if first.tokens == output.tokens and first.acceptance and output.acceptance:
                before, now = first.acceptance.accepted, output.acceptance.accepted
                if now < before - loss_limit(before):
                    self._canary, claim = output, "acceptance decays while the server runs"
                    actual = f"{now} after {counted(self.tally.scenarios, 'scenario')}"
                    finding = Finding(Phase.DRAFT, claim, expected=f"{before} accepted drafts", actual=actual)
                    self.tally.causes[finding.title] += 1
                    self._report(replace(trial, plays=0), Failure(replace(finding, reproduce=output.reproduce)), 0)
        self._stop_if_done()

    def coverage(self) -> Iterator[str]:
        yield from self.tally.lines()
        yield from (f"not judged in {counted(count, 'scenario')}: {why}" for why, count in self.unjudged.most_common(8))
        yield from (one_line(f"met in {counted(count, 'scenario')}, {label}") for label, count in self.met.items())
        yield from map(one_line, self.earlier)


def _brief(reason: Exception) -> str:
    return one_line(str(reason).partition("\n")[0][:200])
