"""Where no oracle knows the drafter, equal outputs must have equal acceptance within noise."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from specparity.engine.requests import Output, Request
from specparity.engine.scenario import LoadAdapter, Scenario, Submit
from specparity.engine.settings import Settings
from specparity.harness.checks.inquiry import Inquiry, Story
from specparity.harness.evidence import Evidence
from specparity.harness.tolerance import loss_limit
from specparity.harness.verdicts import Failure, Finding, Phase

MOST_ALONE = 8
"""How many of a run's requests are sent again, each on its own."""


def loss(pairs: list[tuple[Story, Output, Output]], claim: str, setting: str) -> Finding | None:
    """Each pair is a request's output, and one that it is held to in that other `setting`."""
    counts = [
        (story, ours.acceptance.accepted, theirs.acceptance.accepted)
        for story, ours, theirs in pairs
        if ours.tokens == theirs.tokens and ours.acceptance and theirs.acceptance
    ]
    now, before = sum(count[1] for count in counts), sum(count[2] for count in counts)
    if now >= (least := before - loss_limit(before)):
        return None
    worst = max(counts, key=lambda count: count[2] - count[1])[0]
    return worst.finding(Phase.DRAFT, claim, expected=f"{before} as {setting}, or at least {least}", actual=str(now))


def assert_accepts_as_many(run: Inquiry, others: Mapping[str, Output], claim: str, setting: str) -> bool:
    """A drafter that remembers gains from having seen a text, so the run is measured before and after the others.

    Only a loss in both shows that the order is not its cause. Returns whether enough drafts were accepted for any
    loss to show.
    """

    def lost(outputs: Mapping[str, Output]) -> Finding | None:
        return loss([(run.stories[id], outputs[id], other) for id, other in others.items()], claim, setting)

    finding = lost(run.outputs)
    if finding and lost(run.subject.adapter.run(run.run.asked or run.settings, run.run.scenario).outputs):
        raise Failure(finding)
    equal = (other for id, other in others.items() if other.tokens == run.outputs[id].tokens)
    accepted = sum(other.acceptance.accepted for other in equal if other.acceptance)
    if sharp := accepted > loss_limit(accepted):
        run.ledger.evidence[Evidence.COMPARED_DRAFTS] += accepted
    return sharp


def alone(story: Story) -> Scenario:
    """The request on its own, under a name that lets runs share its output."""
    request: Request = replace(story.request, id="alone", adapter=story.adapter)
    loads = [LoadAdapter(story.adapter, story.adapter)] if story.adapter else []
    return Scenario((*loads, Submit(request)))


def assert_company_costs_nothing(run: Inquiry, play_alone: Callable[[Settings, Scenario], Output]) -> None:
    """Neither batch mates nor a cache hit may lower a request's acceptance."""
    whole = (story for story in run.stories.values() if story.output.finish_reason != "abort")
    stories = [story for story in whole if story.request.sampling.greedy and story.output.acceptance]
    if len(run.stories) > 1:
        stories.sort(key=lambda story: -len(story.output.tokens))
        settings = run.run.asked or run.settings
        others = {story.request.id: play_alone(settings, alone(story)) for story in stories[:MOST_ALONE]}
        assert_accepts_as_many(run, others, "a batch or a hit lowers acceptance", "alone and from a cold cache")
