"""Narrowing a failure: simplifications are tried one at a time, and each after which the trial still fails is kept."""

import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from specparity.engine.errors import InputError
from specparity.harness.core.options import Options
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.judging.simplifications import (
    Stage,
    events_dropped,
    features_off,
    requests_shortened,
    what_it_needs,
)
from specparity.harness.judging.trial import Play, Trial, replay_command, save_trial

SECONDS = 60.0


@dataclass(frozen=True)
class Narrowed:
    trial: Trial
    error: Exception
    """How this trial fails, which may differ from how the first one did."""
    runs: int = 0
    finished: bool = False
    """Whether every simplification was tried before time ran out."""
    settings: tuple[str, ...] | None = None
    """On a server: the words for the settings that it needs, of those that its command can change."""
    rate: str = ""
    """On a server: how often it failed when it was repeated."""

    @property
    def needs(self) -> str:
        return what_it_needs(self.trial, self.settings) + (f"; {self.rate}" if self.rate else "")

    @property
    def summary(self) -> str:
        caveat = "" if self.finished else "; time ran out, so it may need less"
        return f"narrowed: {self.needs} ({counted(self.runs, 'run')}{caveat})"

    @property
    def note(self) -> str:
        """The line that goes into the replay file."""
        return str(self.error).partition("\n")[0] + f"; {self.needs}"


def _failure(trial: Trial, play: Play) -> Exception | None:
    """How the trial fails, or None. A trial that a simplification has made invalid does not count as failing."""
    try:
        trial.examine(play)
    except (InputError, Unsupported):
        return None
    except Exception as error:
        return error
    return None


def narrow(trial: Trial, error: Exception, play: Play, seconds: float) -> Narrowed:
    """Simplifies a failing trial: features, then requests, then lengths, as short requests hide bugs most easily."""
    stages = features_off, events_dropped, requests_shortened
    return simplified(Narrowed(trial, error), stages, partial(_failure, play=play), time.monotonic() + seconds)


def simplified(
    best: Narrowed, stages: Sequence[Stage], fails: Callable[[Trial], Exception | None], deadline: float
) -> Narrowed:
    """Goes through the stages, and back to the first whenever one has helped."""
    tried, stage = {best.trial}, 0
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
            if failure := fails(candidate):
                best = Narrowed(candidate, failure)
        stage = stage + 1 if best.trial is before else 0
    return replace(best, runs=len(tried) - 1, finished=True)


def explain(narrowed: Narrowed, trial: Trial, error: Exception, options: Options) -> None:
    """What `--narrow` does: the error gets a note, which every report shows."""
    error.add_note(narrowed.summary)
    if narrowed.trial != trial:
        error.add_note(textwrap.indent(str(narrowed.error), "  "))
    if options.narrow_to:
        path = save_trial(narrowed.trial, narrowed.note, options.narrow_to)
        error.add_note(f"replay the narrowed failure: {replay_command(path, options)}")
