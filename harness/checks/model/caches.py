"""What a request leaves in both caches is the oracle's KV, and its routing choices are the oracle's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from specparity.harness.checks.judged_run import Admission, JudgedRun, RequestStory
from specparity.harness.checks.numbers import first, first_difference, kv_difference
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def settled(story: RequestStory, admission: Admission) -> int:
    """How many positions of the request had their KV committed when this admission ended."""
    if admission.decodes:
        return min(admission.decodes[-1].root + len(admission.decodes[-1].tokens), len(story.tokens) - 1)
    return admission.prefills[-1].end if admission.prefills else admission.admitted.hit


def _origin(admission: Admission, position: int, cache: str) -> tuple[Phase, int]:
    """The phase and the step that put a position into a cache."""
    for decode in reversed(admission.decodes):
        if position >= decode.root:
            return Phase.DRAFT_EXTEND if cache == "draft" else Phase.COMPACT, decode.step
    for chunk in reversed(admission.prefills):
        if position >= chunk.start:
            return Phase.DRAFT_EXTEND if cache == "draft" else Phase.PREFILL, chunk.step
    return Phase.CACHE_REUSE, admission.admitted.step


def _read_rightly(run: JudgedRun, story: RequestStory, admission: Admission, cache: str, position: int) -> bool:
    """Whether the first pass that attended to the position was right, so that its KV was spoiled only later."""
    reader = next((event.step for event in admission.decodes if event.root > position), None)
    if reader is None or not run.tolerance.exact:
        return False
    phase = Phase.DRAFT if cache == "draft" else Phase.VERIFY
    return not any(
        one.request == story.request.id and one.phase is phase and (one.step or 0) <= reader for one in run.findings
    )


def _kv(run: JudgedRun, story: RequestStory, admission: Admission, cache: str, expected: Array) -> Iterator[Finding]:
    assert admission.released is not None
    actual, length = admission.released.kv.get(cache), settled(story, admission)
    if not run.trace and (actual is None or actual.shape[2] >= length - 1):
        # A probe may leave a cache out or read past the end, and a drafter need not hold the last position.
        if actual is None or (cache == "draft" and run.played.acceptance_settings):
            run.unseen.add(f"the {cache} cache's KV")
            return
        if (shown := (len(actual), *actual.shape[3:])) != (right := (len(expected), *expected.shape[3:])):
            run.misfit = f"the trace's {cache} KV has the layers, heads and head size {shown}, and not {right}"
            return
        length = min(length, actual.shape[2])
        run.evidence[Evidence.KV_POSITIONS] += length
    elif actual is None or actual.shape[2] != length:
        claim, held = f"the {cache} cache holds the wrong number of positions", 0 if actual is None else actual.shape[2]
        yield story.finding(Phase.ACCOUNTING, claim, admission.released.step, expected=str(length), actual=str(held))
        return
    known = min(length, expected.shape[2])
    if wrong := kv_difference(expected[:, :, :known], actual[:, :, :known], run.tolerance.kv):
        (phase, step), claim = _origin(admission, wrong[0], cache), f"the {cache} cache's KV is not the oracle's"
        if _read_rightly(run, story, admission, cache, wrong[0]):
            step, claim = admission.released.step, f"{claim}, although the next pass was right"
        yield story.finding(phase, claim, step, position=wrong[0], **wrong[1])


def _routing(
    run: JudgedRun, story: RequestStory, admission: Admission, expected: tuple[tuple[int, ...], ...], regrets: Array
) -> Iterator[Finding]:
    assert admission.released is not None
    actual, length = admission.released.routing or (), settled(story, admission)
    run.evidence[Evidence.ROUTING] += length
    position = first(regrets[:length] > run.tolerance.logprob)
    if actual != expected[:length]:
        position = first_difference(tuple(map(hash, expected)), tuple(map(hash, actual)))
    if position is not None:
        phase, step = _origin(admission, position, "target")
        wanted, found = (str(rows[position : position + 1]) for rows in (expected, actual))
        claim = "a token's routing choices are not the oracle's"
        yield story.finding(phase, claim, step, position=position, expected=wanted, actual=found)
    elif admission is story.admissions[-1] and story.output.routing != actual:
        yield story.finding(
            Phase.COMPACT, "the returned routing choices are not those that were made", admission.released.step
        )


def caches_match(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values():
        for admission in story.admissions:
            if admission.released is None:
                if run.trace:
                    yield story.finding(Phase.ACCOUNTING, "a request never gave its pages back")
                continue
            reading, routing = run.reading(story, admission), run.forced(admission)
            if reading.kv is not None:
                yield from _kv(run, story, admission, "target", reading.kv)
            if reading.routing is not None and run.trace:
                yield from _routing(run, story, admission, reading.routing, reading.routing_regret)
            drafter = run.drafter if len(story.tokens) > 1 else None
            if drafter and (expected := drafter.kv(story.tokens, story.adapter, routing)) is not None:
                yield from _kv(run, story, admission, "draft", expected)
