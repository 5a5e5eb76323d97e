"""Narrowing a failure: simplifications are tried one at a time, and each after which the trial still fails is kept."""

import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from specparity.engine.errors import InputError
from specparity.engine.requests import PARAMETERS, Request, without
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario, ScenarioEvent, Submit, UnloadAdapter, Wait
from specparity.engine.settings import Settings
from specparity.harness.core.options import Options
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.judging.trial import Play, Trial, replay_command, save_trial

SECONDS = 60.0
Simplification = Callable[[Trial], Trial]
"""Gives a simpler trial, or raises `InputError` where the result would be invalid."""
_OFF = Settings(prefix_cache=False, drafter=None)
_TREE = ("topk", "num_draft_tokens", "num_steps", "drafter")
_KEPT = ("device", "dtype")
_AXES = tuple(field.name for field in fields(Settings) if field.name not in (*_TREE, *_KEPT))
_WITHOUT: Mapping[str, Callable[[Request], Request]] = {
    one.words: partial(without, names=[name for name, other in PARAMETERS.items() if other.words == one.words])
    for one in PARAMETERS.values()
}
_EVENTS = {"an adapter": (LoadAdapter, UnloadAdapter), "an abort": (Abort,), "an eviction": (Evict,)}
_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight")


@dataclass(frozen=True)
class Narrowed:
    trial: Trial
    error: Exception
    """How this trial fails, which may differ from how the first one did."""
    runs: int = 0
    finished: bool = False
    """Whether every simplification was tried before time ran out."""

    @property
    def summary(self) -> str:
        caveat = "" if self.finished else "; time ran out, so it may need less"
        return f"narrowed: {what_it_needs(self.trial)} ({counted(self.runs, 'run')}{caveat})"

    @property
    def note(self) -> str:
        """The line that goes into the replay file."""
        return str(self.error).partition("\n")[0] + f"; {what_it_needs(self.trial)}"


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
    deadline, best, tried = time.monotonic() + seconds, Narrowed(trial, error), {trial}
    stages, stage = (features_off, events_dropped, requests_shortened), 0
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
        path = save_trial(narrowed.trial, narrowed.note, options.narrow_to)
        error.add_note(f"replay the narrowed failure: {replay_command(path, options)}")


def _set(trial: Trial, **values: Any) -> Trial:
    return replace(trial, settings=replace(trial.settings, **values))


def _edit(trial: Trial, edit: Callable[[Request], Request], only: str | None = None) -> Trial:
    def edited(event: ScenarioEvent) -> ScenarioEvent:
        return Submit(edit(event.request)) if isinstance(event, Submit) and only in (None, event.request.id) else event

    return replace(trial, scenario=Scenario(tuple(map(edited, trial.scenario.events))))


def _drop(trial: Trial, dropped: Callable[[ScenarioEvent], bool]) -> Trial:
    return replace(trial, scenario=Scenario(tuple(event for event in trial.scenario.events if not dropped(event))))


def _drop_kinds(trial: Trial, kinds: tuple[type, ...]) -> Trial:
    trial = _edit(trial, partial(replace, adapter=None)) if LoadAdapter in kinds else trial
    return _drop(trial, lambda event: isinstance(event, kinds))


def _drop_requests(trial: Trial, ids: list[str]) -> Trial:
    """The trial without these requests, unless that would leave none."""
    if all(request.id in ids for request in trial.scenario.requests):
        return trial
    aborts = list(map(Abort, ids))
    return _drop(trial, lambda event: event in aborts or (isinstance(event, Submit) and event.request.id in ids))


def _drop_event(trial: Trial, event: ScenarioEvent) -> Trial:
    return _drop(trial, lambda other: other is event)


def features_off(trial: Trial) -> Iterator[Simplification]:
    """Switches off one feature at a time. Graphs and warm-up go first, as later runs are quicker without them."""
    for name in dict.fromkeys(("graphs", "warmup", *_AXES)):
        yield partial(_set, **{name: getattr(_OFF, name)})
    yield partial(_set, drafter=None, num_steps=_OFF.num_steps, topk=1, num_draft_tokens=None)
    yield partial(_set, topk=1, num_draft_tokens=None)
    yield partial(_set, num_steps=_OFF.num_steps, num_draft_tokens=None)
    yield lambda now: _set(now, topk=min(now.settings.topk, 2))
    yield lambda now: _set(now, drafter=now.settings.drafter and Settings.drafter)
    yield from (partial(_drop_kinds, kinds=kinds) for kinds in _EVENTS.values())
    yield from (partial(_edit, edit=edit) for edit in _WITHOUT.values())


def events_dropped(trial: Trial) -> Iterator[Simplification]:
    """Drops half of the requests at a time, then a quarter, down to one, and then each other event."""
    ids = [request.id for request in reversed(trial.scenario.requests)]
    for size in (len(ids) >> n for n in range(1, len(ids).bit_length())):
        yield from (partial(_drop_requests, ids=ids[start : start + size]) for start in range(0, len(ids), size))
    others = (event for event in reversed(trial.scenario.events) if not isinstance(event, Submit))
    yield from (partial(_drop_event, event=event) for event in others)


def _shorter_output(request: Request, share: float) -> Request:
    return replace(request, max_new_tokens=max(1, int(request.max_new_tokens * share)))


def _shorter_prompt(request: Request, share: float) -> Request:
    return replace(request, prompt=request.prompt[: max(1, int(len(request.prompt) * share))])


def requests_shortened(trial: Trial) -> Iterator[Simplification]:
    """Shortens prompts and outputs: first of all requests together, which keeps shared prefixes, then of each."""
    shorter = [partial(cut, share=share) for cut in (_shorter_output, _shorter_prompt) for share in (0.25, 0.5, 0.8)]
    edits: list[Callable[[Request], Request]] = [*shorter, *_WITHOUT.values(), partial(replace, adapter=None)]
    for only in (None, *(request.id for request in trial.scenario.requests)):
        yield from (partial(_edit, edit=edit, only=only) for edit in edits)


def _settings_left(settings: Settings) -> Iterator[str]:
    for name in (*_AXES, *_TREE):
        value = getattr(settings, name)
        if name == "topk" and value > 1:
            yield "topk > 1"
        elif name == "drafter" and value == Settings.drafter:
            yield from ["speculation"] if settings.topk == 1 else []
        elif value != getattr(_OFF, name):
            yield name if value is True else f"{name}={value}"


def what_it_needs(trial: Trial) -> str:
    """What the trial still holds, in words such as "needs graphs, topk > 1 and two requests"."""
    events, requests = trial.scenario.events, trial.scenario.requests
    parts = list(_settings_left(trial.settings))
    parts += [name for name, kinds in _EVENTS.items() if any(isinstance(event, kinds) for event in events)]
    parts += [name for name, edit in _WITHOUT.items() if any(edit(request) != request for request in requests)]
    count = len(requests)
    last = f"{_NUMBERS[count] if count < len(_NUMBERS) else count} request{'s' * (count != 1)}"
    last += " that arrive apart" if count > 1 and _arrive_apart(events) else ""
    return f"needs {', '.join(parts)} and {last}" if parts else f"needs only {last}"


def _arrive_apart(events: tuple[ScenarioEvent, ...]) -> bool:
    arrivals = [index for index, event in enumerate(events) if isinstance(event, Submit)]
    return any(isinstance(event, Wait) for event in events[arrivals[0] : arrivals[-1]])
