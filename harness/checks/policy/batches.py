"""Scheduling: batches stay within their limits, no request starves, and warm-up runs the largest batch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from specparity.engine.settings import DRAFTER_TRAITS, Settings
from specparity.engine.trace import Admitted, Decoded, Forward, Launched, Prefilled, Released, Settled
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

_EVERY_SIZE_BELOW = 64
"""Warm-up must run every batch size below this. From here on it may double the size."""


def _too_many(what: str, step: int, most: int | None, actual: int) -> Iterator[Finding]:
    if most is not None and actual > most:
        yield Finding(
            Phase.ACCOUNTING, f"a step has too many {what}", step=step, expected=str(most), actual=str(actual)
        )


def _rows(settings: Settings, event: Launched) -> int:
    return len(event.decodes) * settings.shape.num_draft_tokens + sum(end - start for _, start, end in event.prefills)


def _launch(run: JudgedRun, event: Launched, running: set[str], last_size: int) -> Iterator[Finding]:
    settings, evidence = run.settings, run.evidence
    requests = [*event.decodes, *(request for request, _, _ in event.prefills)]
    rows = _rows(settings, event)
    adapters = {run.stories[request].adapter for request in requests}
    if len(set(requests)) < len(requests) or not running.issuperset(requests):
        yield Finding(Phase.ACCOUNTING, "a step runs a request twice, or one that is not running", step=event.step)
    yield from _too_many("requests", event.step, settings.max_num_seqs, len(running))
    yield from _too_many("rows", event.step, settings.max_num_batched_tokens, rows)
    yield from _too_many("adapters", event.step, settings.max_loras, len(adapters - {None}))
    evidence[Evidence.FULL_BATCHES] += rows == settings.max_num_batched_tokens
    evidence[Evidence.MIXED_STEPS] += bool(event.decodes and event.prefills)
    evidence[Evidence.MIXED_ADAPTERS] += len({run.stories[request].adapter for request in event.decodes}) > 1
    evidence[Evidence.BATCH_GREW] += 0 < last_size < len(event.decodes)
    evidence[Evidence.BATCH_SHRANK] += 0 < len(event.decodes) < last_size


def steps_keep_their_limits(run: JudgedRun) -> Iterator[Finding]:
    """No step exceeds a limit of the settings, and a request that is still running gets its step's result."""
    assert run.trace is not None
    settings, evidence, last_size = run.settings, run.evidence, 0
    running: set[str] = set()
    in_flight: dict[int, set[str]] = {}
    for event in run.trace.events:
        match event:
            case Admitted():
                running.add(event.request)
            case Launched():
                yield from _launch(run, event, running, last_size)
                yield from _too_many("steps in flight before it", event.step, int(settings.overlap), len(in_flight))
                evidence[Evidence.OVERLAPPED] += bool(in_flight)
                in_flight[event.step] = {*event.decodes, *(request for request, _, _ in event.prefills)}
                last_size = len(event.decodes)
            case Decoded() | Prefilled():
                if event.request not in in_flight.get(event.step, ()):
                    claim = "a result was settled for a request that had left since the launch"
                    yield Finding(Phase.ACCOUNTING, claim, event.request, event.step)
                in_flight.get(event.step, set()).discard(event.request)
            case Settled():
                if lost := in_flight.pop(event.step, set()):
                    yield Finding(Phase.ACCOUNTING, "a running request's result was dropped", min(lost), event.step)
            case Released():
                running.discard(event.request)
                launched = any(event.request in requests for requests in in_flight.values())
                evidence[Evidence.RELEASED_IN_FLIGHT] += launched and event.reason != "finished"
                evidence[Evidence.PREEMPTIONS] += event.reason == "preempted"
                for requests in in_flight.values():
                    requests.discard(event.request)
                if event.reason == "preempted" and settings.max_total_tokens is None:
                    claim = "a request was preempted although the pool has room for all"
                    yield Finding(Phase.ACCOUNTING, claim, event.request, event.step)


def every_pass_is_shown(run: JudgedRun) -> Iterator[Finding]:
    """Each step's rows appear in `Forward` events. The checks of batch sizes read those, and would pass on none."""
    assert run.trace is not None
    shown: Counter[tuple[int, str]] = Counter()
    for forward in run.trace.of(Forward):
        shown[forward.step, forward.model] += forward.rows
    for event in run.trace.of(Launched):
        needed = {"target": _rows(run.settings, event), "draft": int(run.settings.drafter is not None)}
        for model, rows in needed.items():
            if shown[event.step, model] < rows:
                claim, actual = f"the trace lacks a pass of the {model}", f"{shown[event.step, model]} rows"
                yield Finding(Phase.ACCOUNTING, claim, step=event.step, expected=f"{rows} or more", actual=actual)


def row_bound(settings: Settings, padded: bool = False) -> int | None:
    """The most rows in one forward pass: the token budget, plus the rows that the drafter adds to each request.

    Requests may be too few and too short to fill the budget. A batch that is `padded` for a graph can still fill it.
    """
    if settings.max_num_batched_tokens is None:
        return None
    extra = DRAFTER_TRAITS[settings.drafter].extra_rows(settings.num_steps) if settings.drafter else 0
    shape, budget = settings.shape, settings.max_num_batched_tokens
    longest = max(settings.max_model_len or budget, shape.num_draft_tokens, shape.topk)
    return (budget if padded else min(budget, settings.max_num_seqs * longest)) + settings.max_num_seqs * extra


def warm_up_covers_every_batch(run: JudgedRun) -> Iterator[Finding]:
    assert run.trace is not None
    bound, passes = row_bound(run.settings), list(run.trace.of(Forward))
    most = row_bound(run.settings, padded=run.settings.graphs)
    for event in passes:
        yield from _too_many(f"rows in the {event.model}'s pass", event.step, most, event.rows)
    if not run.settings.warmup:
        return
    run.evidence[Evidence.WARMED_UP] += sum(event.warmup for event in passes)
    largest = {
        name: max((e.rows for e in passes if e.warmup and e.model == name), default=0) for name in ("target", "draft")
    }
    if bound is not None and max(largest.values()) < bound:
        claim = "warm-up stops short of the largest batch"
        yield Finding(Phase.WARMUP, claim, step=0, expected=f"{bound} rows", actual=f"{max(largest.values())} rows")
    sizes = sorted({0, *(event.rows for event in passes if event.warmup and event.model == "target")})
    needed = bound or max((event.rows for event in passes if not event.warmup and event.model == "target"), default=0)
    for low, high in pairwise(sizes):  # Beyond what is needed lie only the captures of padded graphs.
        if low < needed and high > (low + 1 if low < _EVERY_SIZE_BELOW else 2 * low):
            yield Finding(Phase.WARMUP, "warm-up skips sizes", step=0, actual=f"none between {low} and {high} rows")
    for event in passes:
        if event.rows > largest[event.model]:
            claim = f"the {event.model} ran a batch larger than any in warm-up"
            expected = f"{largest[event.model]} rows"
            yield Finding(Phase.WARMUP, claim, step=event.step, expected=expected, actual=f"{event.rows} rows")


@dataclass
class _Running:
    prefill_end: int
    remaining: int
    """Tokens that it may still generate, counting one for each step in flight as generated."""
    emits: bool
    """Whether its prefill gives a token. After a preemption it does not."""
    decoding: bool = False


def _advance(event: Launched, running: dict[str, _Running]) -> Iterator[Finding]:
    ready = {request for request, one in running.items() if one.decoding and one.remaining > 0}
    if event.decodes and (starved := ready.difference(event.decodes)):
        yield Finding(Phase.ACCOUNTING, "a step leaves out a request that could decode", min(starved), event.step)
    for request in running.keys() & event.decodes:
        if running[request].remaining <= 0:
            yield Finding(Phase.ACCOUNTING, "a step is spent on a request that is at its limit", request, event.step)
        running[request].remaining -= 1
    for request, _, end in event.prefills:
        if (one := running.get(request)) and end == one.prefill_end:
            one.decoding = True
            if one.emits:
                one.remaining -= 1


def every_request_advances(run: JudgedRun) -> Iterator[Finding]:
    """A decode step includes every request that has tokens left to generate, and no other."""
    assert run.trace is not None and run.settings.max_model_len
    running: dict[str, _Running] = {}
    for event in run.trace.events:
        match event:
            case Admitted():
                story = run.stories[event.request]
                prompt = len(story.request.prompt)
                limit = min(prompt + story.request.max_new_tokens, run.settings.max_model_len)
                end = story.prefill_end(event.known)
                running[event.request] = _Running(end, limit - event.known, emits=event.known == prompt)
            case Launched():
                yield from _advance(event, running)
            case Decoded() if event.request in running:
                running[event.request].remaining -= len(event.tokens) - 1
            case Released():
                running.pop(event.request, None)
