"""The ways in which a trial can be made simpler, and the words for what it still holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from specparity.engine.requests import PARAMETERS, Request, without
from specparity.engine.scenario import (
    Abort,
    Evict,
    LoadAdapter,
    Scenario,
    ScenarioEvent,
    Submit,
    UnloadAdapter,
    Upkeep,
    Wait,
)
from specparity.engine.settings import Settings
from specparity.harness.clients.queries import Query
from specparity.harness.judging.trial import Trial
from specparity.harness.workloads.parameters import NARROWING

Simplification = Callable[[Trial], Trial]
"""Gives a simpler trial, or raises `InputError` where the result would be invalid."""
Stage = Callable[[Trial], Iterable[Simplification]]
_OFF = Settings(prefix_cache=False, drafter=None)
_TREE = ("topk", "num_draft_tokens", "num_steps", "drafter")
_KEPT = ("device", "dtype")
_AXES = tuple(field.name for field in fields(Settings) if field.name not in (*_TREE, *_KEPT))
_WITHOUT: Mapping[str, Callable[[Request], Request]] = {
    one.words: partial(without, names=[name for name, other in PARAMETERS.items() if other.words == one.words])
    for one in PARAMETERS.values()
} | {"a prompt of one token": lambda one: replace(one, prompt=one.prompt * 2) if len(one.prompt) == 1 else one}
_EVENTS = {
    "an adapter": (LoadAdapter, UnloadAdapter),
    "an abort": (Abort,),
    "an eviction": (Evict,),
    "upkeep": (Upkeep,),
}
_OF_QUERIES: Mapping[str, Callable[[Query], Query]] = {
    "a stream": partial(replace, stream=False),
    "several choices": partial(replace, n=1),
    "a structure": partial(replace, schema=None, regex=None, choice=()),
    "a chat": lambda one: one if isinstance(one.prompt, str) else replace(one, prompt=one.prompt.messages[-1].content),
}
EXTRAS = (*_EVENTS, *_WITHOUT, *_OF_QUERIES)
FIELD = "the field "
_MOST_ALONE = 9
_NUMBERS = ("no", "one", "two", "three", "four", "five", "six", "seven", "eight")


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


def only_request(trial: Trial, id: str) -> Trial:
    return _drop_requests(trial, [request.id for request in trial.scenario.requests if request.id != id])


def _sizes(trial: Trial) -> dict[str | Query, int]:
    sizes: dict[str | Query, int] = {one.id: len(one.prompt) + one.max_new_tokens for one in trial.scenario.requests}
    for query in trial.queries:
        turns = [query.prompt] if isinstance(query.prompt, str) else [turn.content for turn in query.prompt.messages]
        sizes[query] = sum(map(len, turns)) + query.max_new_tokens
    return sizes


def longest(trial: Trial) -> int:
    """Its longest request with its output, in tokens. A query's text counts in characters."""
    return max(_sizes(trial).values())


def shorter_than(trial: Trial, size: int) -> Trial | None:
    """The trial with only such requests, if it has any."""
    if len(long := [key for key, length in _sizes(trial).items() if length >= size]) == len(_sizes(trial)):
        return None
    trial = _drop_requests(trial, [key for key in long if isinstance(key, str)])
    return replace(trial, queries=tuple(query for query in trial.queries if query not in long))


def without_extras(trial: Trial, unwanted: Callable[[str], bool]) -> Trial:
    for name, step in extras(trial).items():
        trial = step(trial) if unwanted(name) else trial
    return trial


def with_only(trial: Trial, extra: str | None) -> Trial:
    """Without its other extras."""
    return without_extras(trial, lambda name: name != extra)


def leaps(trial: Trial) -> Iterator[Simplification]:
    """The simplest trials first: one request alone, or one extra. Where a failure costs a start, few should fail."""
    yield from (partial(only_request, id=request.id) for request in trial.scenario.requests[-_MOST_ALONE:])
    yield from (partial(with_only, extra=name) for name in (None, *extras(trial)))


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
    """Two tokens stay: a prompt of one is an edge with bugs of its own, and narrowing must not slip into those."""
    return replace(request, prompt=request.prompt[: max(2, int(len(request.prompt) * share))])


def requests_shortened(trial: Trial) -> Iterator[Simplification]:
    """Shortens prompts and outputs: first of all requests together, which keeps shared prefixes, then of each."""
    shorter = [partial(cut, share=share) for cut in (_shorter_output, _shorter_prompt) for share in (0.25, 0.5, 0.8)]
    edits: list[Callable[[Request], Request]] = [*shorter, *_WITHOUT.values(), partial(replace, adapter=None)]
    for only in (None, *(request.id for request in trial.scenario.requests)):
        yield from (partial(_edit, edit=edit, only=only) for edit in edits)


def _edit_queries(trial: Trial, edit: Callable[[Query], Query]) -> Trial:
    return replace(trial, queries=tuple(map(edit, trial.queries)))


def _without_field(query: Query, name: str) -> Query:
    """It also makes the query greedy if the field is one that may keep it from sampling."""
    gone = {name, "temperature"} if name in NARROWING else {name}
    return replace(query, fields={key: value for key, value in query.fields.items() if key not in gone})


def extras(trial: Trial) -> dict[str, Simplification]:
    """What the trial has beyond plain greedy requests, in words, each with the step that takes it out."""
    steps: dict[str, Simplification] = {name: partial(_drop_kinds, kinds=kinds) for name, kinds in _EVENTS.items()}
    steps |= {name: partial(_edit, edit=edit) for name, edit in _WITHOUT.items()}
    fields: dict[str, Callable[[Query], Query]] = {
        FIELD + name: partial(_without_field, name=name) for query in trial.queries for name in query.fields
    }
    steps |= {name: partial(_edit_queries, edit=edit) for name, edit in {**_OF_QUERIES, **fields}.items()}
    return {name: step for name, step in steps.items() if step(trial) != trial}


def _drop_query(trial: Trial, query: Query) -> Trial:
    return replace(trial, queries=tuple(one for one in trial.queries if one != query) or trial.queries)


def queries_simplified(trial: Trial) -> Iterator[Simplification]:
    yield from (partial(_drop_query, query=query) for query in trial.queries)
    yield partial(_edit_queries, edit=lambda one: replace(one, max_new_tokens=max(1, one.max_new_tokens // 2)))


def _settings_left(settings: Settings) -> Iterator[str]:
    for name in (*_AXES, *_TREE):
        value = getattr(settings, name)
        if name == "topk" and value > 1:
            yield "topk > 1"
        elif name == "drafter" and value == Settings.drafter:
            yield from ["speculation"] if settings.topk == 1 else []
        elif value != getattr(_OFF, name):
            yield name if value is True else f"{name}={value}"


def what_it_needs(trial: Trial, settings: Iterable[str] | None = None) -> str:
    """What the trial still holds, in words such as "needs graphs, topk > 1 and two requests"."""
    events, count = trial.scenario.events, len(trial.scenario.requests) + len(trial.queries)
    parts = [*(_settings_left(trial.settings) if settings is None else settings), *extras(trial)]
    last = f"{_NUMBERS[count] if count < len(_NUMBERS) else count} request{'s' * (count != 1)}"
    last += " that arrive apart" if len(trial.scenario.requests) > 1 and _arrive_apart(events) else ""
    return f"needs {', '.join(parts)} and {last}" if parts else f"needs only {last}"


def _arrive_apart(events: tuple[ScenarioEvent, ...]) -> bool:
    arrivals = [index for index, event in enumerate(events) if isinstance(event, Submit)]
    return any(isinstance(event, Wait) for event in events[arrivals[0] : arrivals[-1]])
