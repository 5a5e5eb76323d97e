"""What a request leaves in both caches is the oracle's KV, and its routing choices are the oracle's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from specparity.harness.checks.judged_run import Inquiry, Stay, Story
from specparity.harness.checks.numbers import first, first_difference, kv_difference
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def settled(story: Story, stay: Stay) -> int:
    """How many positions the stay had computed or reused, and committed, when it ended."""
    if stay.decodes:
        return min(stay.decodes[-1].root + len(stay.decodes[-1].tokens), len(story.tokens) - 1)
    return stay.prefills[-1].end if stay.prefills else stay.admitted.hit


def _origin(stay: Stay, position: int, cache: str) -> tuple[Phase, int]:
    """The phase and the step that put a position into a cache."""
    for decode in reversed(stay.decodes):
        if position >= decode.root:
            return Phase.DRAFT_EXTEND if cache == "draft" else Phase.COMPACT, decode.step
    for chunk in reversed(stay.prefills):
        if position >= chunk.start:
            return Phase.DRAFT_EXTEND if cache == "draft" else Phase.PREFILL, chunk.step
    return Phase.CACHE_REUSE, stay.admitted.step


def _read_rightly(inquiry: Inquiry, story: Story, stay: Stay, cache: str, position: int) -> bool:
    """The first pass that attended to the position was right, so its KV was spoiled only later."""
    reader = next((event.step for event in stay.decodes if event.root > position), None)
    if reader is None or not inquiry.tolerance.exact:
        return False
    phase = Phase.DRAFT if cache == "draft" else Phase.VERIFY
    return not any(
        one.request == story.request.id and one.phase is phase and (one.step or 0) <= reader for one in inquiry.findings
    )


def _kv(inquiry: Inquiry, story: Story, stay: Stay, cache: str, expected: Array) -> Iterator[Finding]:
    assert stay.released is not None
    actual, length = stay.released.kv.get(cache), settled(story, stay)
    if actual is None or actual.shape[2] != length:
        claim, held = f"the {cache} cache holds the wrong number of positions", 0 if actual is None else actual.shape[2]
        yield story.finding(Phase.ACCOUNTING, claim, stay.released.step, expected=str(length), actual=str(held))
        return
    known = min(length, expected.shape[2])
    if wrong := kv_difference(expected[:, :, :known], actual[:, :, :known], inquiry.tolerance.kv):
        (phase, step), claim = _origin(stay, wrong[0], cache), f"the {cache} cache's KV is not the oracle's"
        if _read_rightly(inquiry, story, stay, cache, wrong[0]):
            step, claim = stay.released.step, f"{claim}, although the next pass was right"
        yield story.finding(phase, claim, step, position=wrong[0], **wrong[1])


def _routing(
    inquiry: Inquiry, story: Story, stay: Stay, expected: tuple[tuple[int, ...], ...], regrets: Array
) -> Iterator[Finding]:
    assert stay.released is not None
    actual, length = stay.released.routing or (), settled(story, stay)
    inquiry.evidence[Evidence.ROUTING] += length
    position = first(regrets[:length] > inquiry.tolerance.logprob)
    if actual != expected[:length]:
        position = first_difference(tuple(map(hash, expected)), tuple(map(hash, actual)))
    if position is not None:
        phase, step = _origin(stay, position, "target")
        wanted, found = (str(rows[position : position + 1]) for rows in (expected, actual))
        claim = "a token's routing choices are not the oracle's"
        yield story.finding(phase, claim, step, position=position, expected=wanted, actual=found)
    elif stay is story.stays[-1] and story.output.routing != actual:
        yield story.finding(
            Phase.COMPACT, "the returned routing choices are not those that were made", stay.released.step
        )


def caches_match(inquiry: Inquiry) -> Iterator[Finding]:
    for story in inquiry.stories.values():
        for stay in story.stays:
            if stay.released is None:
                yield story.finding(Phase.ACCOUNTING, "a request never gave its pages back")
                continue
            reading, routing = inquiry.reading(story, stay), inquiry.forced(stay)
            yield from _kv(inquiry, story, stay, "target", reading.kv)
            if reading.routing is not None:
                yield from _routing(inquiry, story, stay, reading.routing, reading.routing_regret)
            drafter = inquiry.drafter if len(story.tokens) > 1 else None
            if drafter and (expected := drafter.kv(story.tokens, story.adapter, routing)) is not None:
                yield from _kv(inquiry, story, stay, "draft", expected)
