"""Play a scenario against an engine whose steps cannot be seen."""

from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial

from specparity.engine.requests import Output
from specparity.engine.scenario import Abort, Evict, LoadAdapter, Scenario, Submit, Wait
from specparity.engine.settings import Settings
from specparity.harness.adapters.calls import Call, fresh_cache
from specparity.harness.adapters.protocol import Run
from specparity.harness.outside.guard import Guard
from specparity.harness.outside.signs import signs
from specparity.harness.outside.threads import results, started
from specparity.harness.verdicts import Unsupported


def observed(guard: Guard, asked: Settings, effective: Settings, scenario: Scenario) -> Run:
    """The scenario's outputs, with what the server's counters gained meanwhile."""
    before = guard.passes()
    run = play(guard, asked, scenario)
    run = replace(run, settings=effective, asked=asked, acceptance_settings=guard.acceptance_settings())
    return replace(run, signs=signs(run, before, guard.passes()))


def play(guard: Guard, settings: Settings, scenario: Scenario) -> Run:
    """A request that is aborted after n steps is given up after n tokens. Other counted waits wait for nothing."""
    _refuse_what_is_missing(guard, scenario)
    cache = fresh_cache() if settings.prefix_cache else None
    calls = {request.id: Call(request, adapter, cache) for request, adapter in scenario.submissions()}
    patience = _steps_until_abort(scenario)
    running: dict[str, Future[Output]] = {}
    at_once = 1
    for event in scenario.events:
        match event:
            case Submit(request):
                call, after = calls[request.id], patience.get(request.id, request.max_new_tokens)
                work = (
                    partial(guard.abandon, call, after)
                    if after < request.max_new_tokens
                    else partial(guard.generate, call)
                )
                at_once = max(at_once, 1 + sum(not future.done() for future in running.values()))
                running[request.id] = started(work)
                if not guard.client.concurrent:
                    running[request.id].result()
            case Wait(None):
                results(running.values())
            case Abort(request_id):
                wait([running[request_id]])
    return Run(settings, scenario, dict(zip(running, results(running.values()), strict=True)), most_at_once=at_once)


def _steps_until_abort(scenario: Scenario) -> dict[str, int]:
    age: dict[str, int] = {}
    patience: dict[str, int] = {}
    for event in scenario.events:
        match event:
            case Submit(request):
                age[request.id] = 0
            case Wait(steps):
                age = {} if steps is None else {name: waited + steps for name, waited in age.items()}
            case Abort(request_id) if request_id in age:
                patience[request_id] = max(age.pop(request_id), 1)
    return patience


def _refuse_what_is_missing(guard: Guard, scenario: Scenario) -> None:
    info = guard.info
    for event in scenario.events:
        if isinstance(event, Evict):
            raise Unsupported(f"{info.name} cannot be told to evict from one cache")
        if isinstance(event, LoadAdapter) and event.source not in info.adapters:
            raise Unsupported(f"the {guard.role} has no adapter {event.source!r}")
        if isinstance(event, Submit) and info.context is not None:
            size = len(event.request.prompt) + event.request.max_new_tokens
            if size >= info.context:
                raise Unsupported(f"a request of {size} tokens needs more than the context of {info.context}")
