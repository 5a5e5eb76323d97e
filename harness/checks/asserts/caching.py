"""Prefix hits and leaks as a server shows them: in hit lengths, accepted counts and what still fits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario, Submit, Upkeep, Wait
from specparity.harness.checks.asserts.same import loss
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.core.features import EngineInfo
from specparity.harness.core.verdicts import EngineError, Failure, Finding, Phase
from specparity.harness.workloads.builder import USUAL_BLOCK


def _shared(story: RequestStory, other: RequestStory) -> int:
    if story.adapter != other.adapter:
        return 0
    return sum(1 for _ in takewhile(bool, map(int.__eq__, story.request.prompt, other.tokens)))


def _with_history(run: JudgedRun) -> Iterator[tuple[RequestStory, list[RequestStory], list[RequestStory]]]:
    """Each request, those that had ended when it came, and all others that may have run before it."""
    ended: list[RequestStory] = []
    wave: list[RequestStory] = []
    for event in (*run.played.scenario.events, Wait()):
        if isinstance(event, Submit):
            wave.append(run.stories[event.request.id])
        elif event == Wait():
            yield from ((story, ended, [other for other in ended + wave if other is not story]) for story in wave)
            ended, wave = ended + wave, []


def assert_hits_are_whole(run: JudgedRun, plain: JudgedRun) -> None:
    """Each cache hit is no longer than what was cached, and about as long as in `plain`, the run without a drafter.

    It may be a block and a token shorter, since a drafter needs the target's state at the last reused position. Only
    prefixes of requests that had ended before a request came must be reused.
    """
    hits = {id: output.cached_tokens or 0 for id, output in plain.outputs.items()}
    block = math.gcd(*hits.values())
    for story, ended, started in _with_history(run):
        sure, most = (max((_shared(story, other) for other in others), default=0) for others in (ended, started))
        hit, least = story.output.cached_tokens, min(hits[story.request.id], sure) - block - 1
        if hit is not None and not least <= hit <= most:
            claim = "a hit is shorter than without speculation" if hit < least else "a hit is longer than was cached"
            expected = f"{max(least, 0)} to {most} tokens"
            raise Failure(story.finding(Phase.CACHE_REUSE, claim, expected=expected, actual=str(hit)))


def surely_cached(info: EngineInfo) -> int:
    """A prompt's length that every prefix cache reuses some of: three of its largest units, and off their end."""
    unit = max(USUAL_BLOCK, info.boundaries.get("block", 0), info.boundaries.get("state page", 0))
    return max(3 * unit, info.boundaries.get("shortest hit", 0)) + 5


def assert_a_repeat_hits(run: JudgedRun, least: int) -> None:
    """If the run is one prompt of `least` tokens, twice in turn, the second reuses something."""
    if len(run.stories) == 2 and run.settings.prefix_cache:
        (first, _, _), (second, ended, _) = _with_history(run)
        plain = replace(first.request, id=second.request.id) == second.request and not second.request.prompt_logprobs
        whole = first.output.finish_reason != "abort" and Upkeep not in map(type, run.played.scenario.events)
        if ended and plain and whole and len(first.request.prompt) == least and second.output.cached_tokens == 0:
            raise Failure(second.finding(Phase.CACHE_REUSE, "a prompt that comes again gets no hit"))


def assert_repeats_accept_as_many(run: JudgedRun) -> None:
    """A request that repeats an earlier one of the run accepts as many drafts, within noise. It may accept more."""
    cold: dict[object, RequestStory] = {}
    pairs = []
    for story in run.stories.values():
        first = cold.setdefault((story.adapter, story.request.prompt, story.output.tokens), story)
        if first is not story:
            pairs.append((story, story.output, first.output))
    if not run.played.acceptance_settings and (finding := loss(pairs, "a hit lowers acceptance", "from a cold cache")):
        raise Failure(finding)


def assert_pool_is_whole(play: Callable[[Scenario], JudgedRun], history: Scenario, large: Request) -> None:
    """No KV blocks leak: `large`, a request that nearly fills the pool, is still served after `history`.

    `play` is `run` with its settings bound. Each part is played alone first, so only a leak can fail the two together.
    """
    play(Scenario.together(large))
    play(history)
    try:
        play(Scenario((*history.events, Wait(), Submit(large))))
    except EngineError as error:
        size = len(large.prompt) + large.max_new_tokens
        claim, expected = "the pool no longer holds what it held", f"{size} tokens, as before the other requests"
        raise Failure(Finding(Phase.ACCOUNTING, claim, large.id, expected=expected, actual=str(error))) from error
