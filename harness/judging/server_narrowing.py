"""Narrowing on a server, where a start is slow and a failure may come and go. Only the same failure counts."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from specparity.engine.errors import InputError
from specparity.engine.settings import Settings
from specparity.harness.clients.calls import Refused, Stalled
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import EngineError, Failure, NotExercised, Unsupported
from specparity.harness.judging.narrowing import Narrowed, simplified
from specparity.harness.judging.simplifications import (
    Simplification,
    Stage,
    events_dropped,
    extras,
    leaps,
    only_request,
    queries_simplified,
    requests_shortened,
)
from specparity.harness.judging.trial import MOST_PLAYS, Trial

SECONDS = 300.0
STEADY, REPEATS = 3, 8
"""A failure that comes so often in a row is taken to come always. Any other is repeated so often for its rate."""
MOST_TRIES = 6
SURE = 4
"""A replay is repeated until it should have failed this often. It then misses its bug about one time in 50."""
_OFF = {"graphs": False, "overlap": False, "prefix_cache": False, "page_size": 1, "topk": 1, "num_draft_tokens": None}
_OFF |= dict.fromkeys(("chunk_size", "max_total_tokens", "max_loras"))


def cause(error: Exception) -> str:
    """What makes two failures the same. A crash shows in many ways, so errors are only told apart coarsely."""
    if isinstance(error, Failure):
        return error.finding.title
    side = "baseline" if str(error).startswith(("baseline", "the baseline")) else "candidate"
    if isinstance(error, Refused):
        return f"the {side} refused a request"
    if "did not start" in str(error).partition("\n")[0]:
        return f"the {side} did not start"
    return f"the {side} {'hung' if isinstance(error, Stalled) else 'crashed or answered nonsense'}"


def plainest(usual: Settings, axes: Iterable[str]) -> dict[str, Any]:
    """For each setting that can be changed, the value that switches it off, or else its usual one."""
    return {name: _OFF.get(name, getattr(usual, name)) for name in sorted(axes)}


def _words(settings: Settings, plain: Mapping[str, Any]) -> Iterator[str]:
    for name, off in plain.items():
        if (value := getattr(settings, name)) != off:
            yield "topk > 1" if name == "topk" else name if value is True else f"{name}={value}"


def _set(trial: Trial, values: Mapping[str, Any]) -> Trial:
    resized: dict[str, Any] = {"num_draft_tokens": None} if values.keys() & {"topk", "num_steps"} else {}
    return replace(trial, settings=replace(trial.settings, **{**resized, **values}))


class ServerNarrowing:
    """`play` raises a trial's failure. `plain` is from `plainest`, and `restart` gives a fresh server if it can."""

    def __init__(
        self, play: Callable[[Trial], object], plain: Mapping[str, Any], restart: Callable[[], None] | None = None
    ) -> None:
        self._play, self._plain, self._restart = play, plain, restart
        self._cause, self._runs = "", 0

    def as_it_is(self, trial: Trial, error: Exception) -> Narrowed:
        settings = tuple(_words(trial.settings, self._plain))
        return Narrowed(replace(trial, cause=cause(error)), error, finished=True, settings=settings)

    def narrow(self, trial: Trial, error: Exception, seconds: float) -> Narrowed:
        self._cause, self._runs, deadline = cause(error), 0, time.monotonic() + seconds
        steady = STEADY if isinstance(error, Failure) else 1  # A crash costs a start.
        first = Narrowed(trial, error, finished=True)
        if isinstance(error, Failure) and error.finding.request:  # Repeats are quicker if it is alone.
            alone = partial(only_request, id=error.finding.request)
            first = simplified(first, [lambda _: [alone]], partial(self._always_fails, times=2), deadline)
        best, (failed, runs) = first, self._rate(first.trial, steady, deadline - seconds / 2 - time.monotonic())
        if failed:
            fails = partial(self._fails, tries=min(math.ceil(2 * runs / failed), MOST_TRIES))
            if failed == runs:
                fails = partial(self._always_fails, times=min(steady, 2))
            else:  # One try each drops most requests, and leaves fewer steps that need many.
                first = simplified(first, [leaps, events_dropped], partial(self._fails, tries=1), deadline)
            small = self._shrunk(first, fails, deadline)
            if self._restart:
                self._restart()
            # If it no longer comes, it had come to depend on what earlier runs left in the server.
            if (rate := self._rate(small.trial, steady, max(deadline - time.monotonic(), seconds / 4)))[0]:
                best, (failed, runs) = small, rate
        plays = 1 if failed == runs else min(math.ceil(SURE * runs / max(failed, 1)), MOST_PLAYS)
        whole = self.as_it_is(replace(best.trial, plays=plays), best.error)
        words = f"it failed in {failed} of {counted(runs, 'repeat')}"
        return replace(whole, runs=self._runs, finished=best.finished, rate=words)

    def _shrunk(self, best: Narrowed, fails: Callable[[Trial], Exception | None], deadline: float) -> Narrowed:
        """Requests go first. Settings go last, since each costs a start, and get a third of the time."""
        stages: list[Stage] = [leaps, events_dropped, queries_simplified, self._extras]
        if isinstance(best.error, Failure):  # Each shorter request that still crashes would cost a start too.
            stages.append(requests_shortened)
        kept = (deadline - time.monotonic()) / 3 if any(_words(best.trial.settings, self._plain)) else 0
        best = simplified(replace(best, finished=False), stages, fails, deadline - kept)
        whole = simplified(replace(best, finished=False), [self._settings_off], fails, deadline)
        return replace(whole, finished=whole.finished and best.finished)

    def _rate(self, trial: Trial, steady: int, seconds: float) -> tuple[int, int]:
        """The seconds count from the end of the first run, which may have to wait for a start."""
        failed, runs = int(bool(self._fails(trial, 1))), 1
        deadline = time.monotonic() + seconds
        while runs < (steady if failed == runs else REPEATS) and time.monotonic() < deadline:
            failed, runs = failed + bool(self._fails(trial, 1)), runs + 1
        return failed, runs

    def _always_fails(self, trial: Trial, times: int) -> Exception | None:
        """A steady failure is not traded for one that comes by luck."""
        error = None
        for _ in range(times):
            if (error := self._fails(trial, 1)) is None:
                break
        return error

    def _fails(self, trial: Trial, tries: int) -> Exception | None:
        for _ in range(tries):
            self._runs += 1
            try:
                self._play(trial)
            except (InputError, Unsupported, NotExercised):
                break
            except (Failure, EngineError) as error:
                if cause(error) == self._cause:
                    return error
        return None

    @staticmethod
    def _extras(trial: Trial) -> Iterable[Simplification]:
        return extras(trial).values()

    def _settings_off(self, trial: Trial) -> Iterator[Simplification]:
        """All at once first: many bugs need no setting."""
        yield partial(_set, values=self._plain)
        yield from (partial(_set, values={name: value}) for name, value in self._plain.items())
