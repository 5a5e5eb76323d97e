"""KV pages: each is free, cached or in use at every step, and no request holds too few or far too many."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import get_args

from specparity.engine.scenario import CacheName
from specparity.engine.trace import Admitted, Decoded, Evicted, Launched, Pages, Published, Released
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.core.verdicts import Finding, Phase


def _ownership(event: Pages, published: set[int], running: set[str]) -> Iterator[tuple[str, set[int] | set[str]]]:
    """Each possible finding, with the pages or requests that it is true of."""
    holders = Counter(chain.from_iterable(event.held.values()))
    owners = [*event.free, *event.idle, *holders]
    owned = set(owners)
    yield "pages are held for a request that is not running", set(event.held) ^ running
    if len(owned) != len(owners):
        yield "a page has two owners", {page for page, count in Counter(owners).items() if count > 1}
    yield "a page has no owner", owned.symmetric_difference(range(1, event.total + 1))
    yield "requests share a page that is not published", {p for p, count in holders.items() if count > 1} - published
    yield "a page is kept although it holds no published block", set(event.idle) - published
    yield "a published block lies in a free page", published.intersection(event.free)


def _page_counts(run: JudgedRun, event: Pages, lengths: dict[str, int]) -> Iterator[Finding]:
    """A request's pages cover its tokens, and at most four full draft trees more, which an engine may reserve."""
    shape, size = run.settings.shape, run.settings.page_size
    ahead = 4 * (shape.num_draft_tokens + shape.num_steps * (shape.topk + 1))
    for request, pages in event.held.items() if event.cache != "state" else ():
        story = run.stories[request]
        length = lengths.get(request, 0)
        least, most = math.ceil(length / size), math.ceil((max(length, len(story.tokens)) + ahead) / size)
        if not least <= len(pages) <= most:
            claim = f"a request holds the wrong number of {event.cache} pages"
            yield story.finding(
                Phase.ACCOUNTING, claim, event.step, expected=f"{least} to {most}", actual=str(len(pages))
            )


def pages_have_one_owner(run: JudgedRun) -> Iterator[Finding]:
    assert run.trace is not None
    published: dict[str, set[int]] = defaultdict(set)
    lengths: dict[str, int] = {}
    for event in run.trace.events:
        match event:
            case Published():
                published[event.cache].add(event.page)
            case Evicted():
                published[event.cache].discard(event.page)
            case Admitted():
                lengths[event.request] = event.hit
            case Launched():
                lengths.update((request, end) for request, _, end in event.prefills)
            case Decoded():
                lengths[event.request] = event.root + len(event.tokens)
            case Released():
                if lengths.pop(event.request, None) is None:
                    yield Finding(Phase.ACCOUNTING, "a request was released twice", event.request, event.step)
            case Pages():
                for claim, culprits in _ownership(event, published[event.cache], set(lengths)):
                    if culprits:
                        actual = f"{event.cache} cache: " + ", ".join(sorted(map(str, culprits))[:8])
                        yield Finding(Phase.ACCOUNTING, claim, step=event.step, actual=actual)
                        return
                yield from _page_counts(run, event, lengths)


def pressure_evicts_no_more_than_it_needs(run: JudgedRun) -> Iterator[Finding]:
    """An eviction to make room leaves no page free, unless something else freed one since the last `Pages` event."""
    assert run.trace is not None
    evicted: set[str] = set()
    freed: set[str] = set()
    for event in run.trace.events:
        match event:
            case Evicted():
                (evicted if event.cause == "pressure" else freed).add(event.cache)
            case Released():
                freed.update(get_args(CacheName))
            case Pages():
                if event.free and event.cache in evicted - freed:
                    claim, actual = "blocks were evicted for room that nobody took", f"{len(event.free)} free pages"
                    yield Finding(Phase.CACHE_REUSE, claim, step=event.step, actual=f"{event.cache} cache: {actual}")
                evicted.discard(event.cache)
                freed.discard(event.cache)
