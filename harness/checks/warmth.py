"""What a prefix hit may cost, judged from hit lengths and accepted counts alone."""

import math
from itertools import takewhile

from specparity.harness.checks.inquiry import Inquiry, Story
from specparity.harness.tolerance import loss_limit
from specparity.harness.verdicts import Failure, Phase


def _shared(story: Story, other: Story) -> int:
    if story.adapter != other.adapter:
        return 0
    return sum(1 for _ in takewhile(bool, map(int.__eq__, story.request.prompt, other.tokens)))


def assert_hits_are_whole(run: Inquiry, plain: Inquiry) -> None:
    """A hit covers no more than was computed, and falls short of plain decoding's by a block and a token at most.

    A drafter needs the target's state at the last reused position, which may cost that much. The requests ran in turn.
    """
    stories = list(run.stories.values())
    hits = {id: output.cached_tokens or 0 for id, output in plain.outputs.items()}
    block = math.gcd(*hits.values())
    for number, story in enumerate(stories):
        hit, least = story.output.cached_tokens, hits[story.request.id] - block - 1
        most = max((_shared(story, earlier) for earlier in stories[:number]), default=0)
        if hit is not None and not least <= hit <= most:
            claim = "a hit is shorter than without speculation" if hit < least else "a hit is longer than was cached"
            expected = f"{max(least, 0)} to {most} tokens"
            raise Failure(story.finding(Phase.CACHE_REUSE, claim, expected=expected, actual=str(hit)))


def assert_repeats_accept_as_many(run: Inquiry) -> None:
    """Of two equal outputs, the later may accept more drafts, as some drafters remember, and fewer only by noise."""
    cold: dict[object, Story] = {}
    pairs = []
    for story in run.stories.values():
        first = cold.setdefault((story.adapter, story.request.prompt, story.output.tokens), story)
        if first is not story and first.output.acceptance and story.output.acceptance:
            pairs.append((first.output.acceptance.accepted, story.output.acceptance.accepted, story))
    before, now = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
    if now < (least := before - loss_limit(before)):
        worst = max(pairs, key=lambda pair: pair[0] - pair[1])[2]
        expected = f"{before} as from a cold cache, or at least {least}"
        raise Failure(worst.finding(Phase.DRAFT, "a hit lowers acceptance", expected=expected, actual=str(now)))
