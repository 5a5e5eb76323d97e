"""Running a replay file as a case."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from specparity.engine.errors import InputError, insist
from specparity.engine.scenario import LoadAdapter
from specparity.harness.checks.subject import Subject
from specparity.harness.commands.explore import session
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import Ledger, NotExercised, Unsupported, Verdict
from specparity.harness.judging import narrowing, server_narrowing
from specparity.harness.judging.case_runner import CaseRunner
from specparity.harness.judging.narrowing import Narrowed, explain, narrow
from specparity.harness.judging.server_player import ServerPlayer
from specparity.harness.judging.trial import Trial, compare_with_bare
from specparity.harness.plugin import outcomes
from specparity.harness.reports.records import Case


class Replayer:
    def __init__(self, subject: Subject, options: Options, overrides: Mapping[str, str | None]) -> None:
        """`overrides` are settings that replace a file's."""
        self.subject, self.runner, self.options, self.overrides = subject, CaseRunner(subject), options, overrides

    def case(self, path: Path, trial: Trial) -> Case:
        """Judges one file. No evidence is required, as a shrunk trial no longer exercises all that it switches on."""
        started, ledger = time.monotonic(), Ledger()
        case = Case(session.replay_id(path), Verdict.PASSED)
        try:
            trial = self.fitted(trial)
            self.play(ledger, trial)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (Unsupported, NotExercised) as error:
            case = outcomes.from_error(case.id, error, "")
        except Exception as error:
            if self.options.narrows:
                explain(self.narrowed(trial, error), trial, error, self.options)
            case = session.failed(path, error, self.options)
        return replace(outcomes.with_counts(case, ledger), seconds=round(time.monotonic() - started, 4))

    def play(self, ledger: Ledger, trial: Trial) -> None:
        compare_with_bare(self.runner.candidate(ledger, trial.settings, trial.scenario), self.runner.judged)

    def narrowed(self, trial: Trial, error: Exception) -> Narrowed:
        return narrow(trial, error, self.runner.judged, narrowing.SECONDS)

    def fitted(self, trial: Trial) -> Trial:
        if trial.queries:
            raise Unsupported("a query in text needs a server and a running baseline")
        settings = replace(trial.settings, **self.overrides)  # type: ignore[arg-type]
        if not session.has_device(settings.device):
            raise Unsupported(f"it ran on {settings.device}, and torch sees no GPU; --device cpu replays it here")
        bundled = self.subject.driver.describe().adapters
        for event in trial.scenario.events:
            # Any other name would be looked up on the disk and on the hub, and a file should not decide that.
            if isinstance(event, LoadAdapter) and bundled:
                insist(event.source in bundled, f"the adapter {event.source!r} is not one of {', '.join(bundled)}")
        return replace(trial, settings=settings)


class ServerReplayer(Replayer):
    def __init__(self, subject: Subject, options: Options, overrides: Mapping[str, str | None]) -> None:
        super().__init__(subject, options, overrides)
        self.player = ServerPlayer(subject, options)

    def play(self, ledger: Ledger, trial: Trial) -> None:
        self.player.replay(trial, ledger)

    def narrowed(self, trial: Trial, error: Exception) -> Narrowed:
        return self.player.narrowing.narrow(trial, error, server_narrowing.SECONDS)

    def fitted(self, trial: Trial) -> Trial:
        return self.player.fitted(trial)
