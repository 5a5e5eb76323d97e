"""Narrowing a failure: simplifications are tried one at a time, and each after which the trial still fails is kept."""

import textwrap
import time
from dataclasses import dataclass, replace

from specparity.engine.errors import InputError
from specparity.harness.exploring import files, simpler
from specparity.harness.exploring.trials import Play, Trial
from specparity.harness.options import Options
from specparity.harness.reports.plain import counted
from specparity.harness.verdicts import Unsupported

SECONDS = 60.0


@dataclass(frozen=True)
class Narrowed:
    trial: Trial
    error: Exception
    """How this trial fails, which may differ from how the first one did."""
    runs: int = 0
    finished: bool = False
    """No single simplification is left that still fails."""

    @property
    def summary(self) -> str:
        caveat = "" if self.finished else "; time ran out, so it may need less"
        return f"narrowed: {simpler.needs(self.trial)} ({counted(self.runs, 'run')}{caveat})"

    @property
    def note(self) -> str:
        """For the replay file."""
        return str(self.error).partition("\n")[0] + f"; {simpler.needs(self.trial)}"


def _failure(trial: Trial, play: Play) -> Exception | None:
    """Switching one thing off can make a trial invalid, which is not the failure that we are after."""
    try:
        trial.examine(play)
    except (InputError, Unsupported):
        return None
    except Exception as error:
        return error
    return None


def narrow(trial: Trial, error: Exception, play: Play, seconds: float) -> Narrowed:
    """A shorter request gives a bug fewer chances to show, so features and requests go before lengths do."""
    deadline, best, tried = time.monotonic() + seconds, Narrowed(trial, error), {trial}
    stages, stage = (simpler.features_off, simpler.events_dropped, simpler.requests_shortened), 0
    while stage < len(stages):
        before = best.trial
        for step in stages[stage](before):
            try:
                candidate = step(best.trial)
            except InputError:
                continue
            if candidate in tried:
                continue
            if time.monotonic() >= deadline:
                return replace(best, runs=len(tried) - 1)
            tried.add(candidate)
            if failure := _failure(candidate, play):
                best = Narrowed(candidate, failure)
        stage = stage + 1 if best.trial is before else 0
    return replace(best, runs=len(tried) - 1, finished=True)


def explain(trial: Trial, error: Exception, play: Play, options: Options) -> None:
    """What `--narrow` does: the error gets a note, which every report shows."""
    narrowed = narrow(trial, error, play, SECONDS)
    error.add_note(narrowed.summary)
    if narrowed.trial != trial:
        error.add_note(textwrap.indent(str(narrowed.error), "  "))
    if options.narrow_to:
        path = files.save(narrowed.trial, narrowed.note, options.narrow_to)
        error.add_note(f"replay the narrowed failure: {files.command(path, options)}")
