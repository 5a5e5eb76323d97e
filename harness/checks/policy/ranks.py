"""Ranks agree on every step's outcome, and issue the same collectives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TypeVar

from specparity.engine.trace import (
    Advanced,
    Collective,
    Decoded,
    DummyPass,
    Event,
    Forward,
    Launched,
    Prefilled,
    Released,
    Trace,
)
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

E = TypeVar("E", bound=Event)


def _divergences(by_rank: Mapping[int, Sequence[E]], whole: bool) -> Iterator[tuple[int, E | None, int, E | None]]:
    """Where each rank first differs from the first rank. Unless the lists are `whole`, one may end early."""
    (first, ours), *others = by_rank.items()
    for rank, theirs in others:
        pairs = zip_longest(ours, theirs) if whole else zip(ours, theirs, strict=False)
        if divergence := next((pair for pair in pairs if pair[0] != pair[1]), None):
            yield first, divergence[0], rank, divergence[1]


def _describe(event: Event | None) -> str:
    match event:
        case None:
            return "nothing more"
        case Advanced():
            return f"request {event.request} accepts {event.accept_length} drafts and has length {event.length}"
        case Collective():
            return f"{event.name}, in step {event.step}"
    return repr(event)[:300]


def _finding(phase: Phase, claim: str, first: int, ours: Event | None, rank: int, theirs: Event | None) -> Finding:
    earliest = min(filter(None, (ours, theirs)), key=lambda event: event.step)
    expected, actual = f"rank {first}: {_describe(ours)}", f"rank {rank}: {_describe(theirs)}"
    return Finding(phase, claim, getattr(earliest, "request", None), earliest.step, expected=expected, actual=actual)


def counts_agree(logs: Mapping[int, Trace]) -> Iterator[Finding]:
    """The ranks of one data-parallel replica accept equally many drafts at each step, and reach the same lengths."""
    for first, ours, rank, theirs in _divergences({n: list(log.of(Advanced)) for n, log in logs.items()}, whole=False):
        assert ours and theirs
        what = "a length" if ours.accept_length == theirs.accept_length else "an accepted count"
        yield _finding(Phase.ACCEPT, f"ranks disagree on {what}", first, ours, rank, theirs)


def collectives_agree(logs: Mapping[int, Trace], whole: bool) -> Iterator[Finding]:
    """A group's ranks issue the same collectives. A log may end early unless it is `whole`: its rank may have died."""
    issued = {rank: [replace(event, replayed=False) for event in log.of(Collective)] for rank, log in logs.items()}
    for group in sorted({event.group for events in issued.values() for event in events}):
        met = {rank: [event for event in issued[rank] if event.group == group] for rank in group if rank in issued}
        for divergence in _divergences(met, whole):
            yield _finding(Phase.ACCOUNTING, "ranks issued different collectives", *divergence)


def _decision(event: Event) -> Event:
    """The part of an event that all ranks must share: without the numbers that only some of them compute."""
    match event:
        case Decoded():
            return Advanced(event.step, event.request, len(event.tokens) - 1, event.root + len(event.tokens))
        case Prefilled():
            return Launched(event.step, ((event.request, event.start, event.end),), ())
        case Released():
            return replace(event, kv={}, routing=None)
        case Forward(model="draft"):
            return replace(event, rows=0)
    return event


def hosts_agree(traces: Mapping[int, Trace]) -> Iterator[Finding]:
    """The ranks of one replica schedule the same batches, accept the same counts and cache the same blocks."""
    decisions = {rank: list(map(_decision, trace.events)) for rank, trace in traces.items()}
    for divergence in _divergences(decisions, whole=True):
        yield _finding(Phase.ACCOUNTING, "the schedulers of two ranks decided differently", *divergence)


def devices_match_their_host(run: JudgedRun) -> Iterator[Finding]:
    """Accept lengths and sequence lengths on the device equal the host's. Ranks that agree could all be wrong."""
    assert run.trace is not None
    held = set(run.trace.of(Advanced))
    for event in run.trace.of(Decoded) if run.settings.num_ranks > 1 else ():
        if (settled := _decision(event)) not in held:
            claim = "a rank's device does not hold what its host settled"
            yield Finding(Phase.ACCOUNTING, claim, event.request, event.step, expected=_describe(settled))


def each_replica(run: JudgedRun) -> Iterator[JudgedRun]:
    """Each data-parallel replica as a run of its own, since it has its own steps, pages and graphs."""
    if not run.played.replicas:
        yield run
    for played in run.played.replicas:
        yield (replica := JudgedRun(run.subject, played))
        run.findings += replica.findings
        run.evidence.update(replica.evidence)
        run.within_noise |= replica.within_noise


def count_collectives(run: JudgedRun) -> None:
    """Records as evidence the collectives, and the dummy passes that kept replicas in step."""
    assert run.trace is not None
    trace, evidence = run.trace, run.evidence
    for collective in trace.of(Collective):
        evidence[Evidence.COLLECTIVES] += 1
        evidence[Evidence.REPLAYED_COLLECTIVES] += collective.replayed
    busy = {event.step for event in trace.of(Launched)}
    for step in {event.step for event in trace.of(DummyPass)}:
        evidence[Evidence.UNEQUAL_PHASES if step in busy else Evidence.IDLE_STEPS] += 1
