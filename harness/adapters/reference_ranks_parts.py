"""Dealing a scenario out to replicas, and putting what their ranks saw together as one engine's run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from specparity.engine.requests import Tokens
from specparity.engine.scenario import Abort, Event, Scenario, Submit
from specparity.engine.trace import Released, Trace
from specparity.harness.adapters.protocol import Run

_AFFINITY_TOKENS = 4


def dealt(scenario: Scenario, replicas: int) -> list[Scenario]:
    """Requests go round in turn, but one that starts like an earlier one follows it, to find its prefix cached."""
    by_start: dict[Tokens, int] = {}
    homes = {
        request.id: by_start.setdefault(request.prompt[:_AFFINITY_TOKENS], len(by_start) % replicas)
        for request in scenario.requests
    }

    def concerns(event: Event, replica: int) -> bool:
        if isinstance(event, Submit | Abort):
            return homes[event.request.id if isinstance(event, Submit) else event.request_id] == replica
        return True

    return [Scenario(tuple(event for event in scenario.events if concerns(event, n))) for n in range(replicas)]


def _routing(by_stage: Sequence[tuple[Tokens, ...] | None]) -> tuple[Tokens, ...] | None:
    routed = [rows for rows in by_stage if rows is not None]
    return tuple(tuple(chain(*row)) for row in zip(*routed, strict=True)) if routed else None


def _released(stages: list[tuple[Released, ...]], copies: Mapping[str, int]) -> Released:
    kv = {
        cache: np.concatenate([np.concatenate([one.kv[cache] for one in s[:: copies[cache]]], 3) for s in stages])
        for cache in stages[-1][0].kv
    }
    return replace(stages[-1][0], kv=kv, routing=_routing([shards[0].routing for shards in stages]))


def joined(runs: list[Run], log: Trace, copies: Mapping[str, int]) -> Run:
    """The leader's run, with the layers and heads of all its replica's `runs`. `copies` shards hold each KV head."""
    tp = runs[0].settings.tp
    leader, releases = runs[-tp], zip(*(run.trace.of(Released) for run in runs if run.trace), strict=True)
    whole = (_released([parts[n : n + tp] for n in range(0, len(parts), tp)], copies) for parts in releases)
    assert leader.trace is not None
    events = [next(whole) if isinstance(event, Released) else event for event in leader.trace.events]
    outputs = {
        id: replace(output, routing=_routing([run.outputs[id].routing for run in runs[::tp]]))
        for id, output in leader.outputs.items()
    }
    return replace(leader, outputs=outputs, trace=Trace(events + log.events))
