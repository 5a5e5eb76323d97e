"""Comparisons of two runs of one engine, in settings that must change neither tokens nor acceptance.

Each run has passed the scorer already, so tokens that differ within noise are no failure here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from specparity.engine.requests import Output, Request
from specparity.engine.scenario import LoadAdapter, Scenario, Submit
from specparity.engine.settings import Settings
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.model.drafts import draw
from specparity.harness.checks.numbers import difference, first_difference, kv_difference
from specparity.harness.core.evidence import NOT_JUDGED, Evidence
from specparity.harness.core.features import Feature
from specparity.harness.core.tolerance import loss_limit
from specparity.harness.core.verdicts import Failure, Finding, NotExercised, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array

_MOVED_BY_NOISE = 0.9
"""Noise moves fewer than this share of seeded samples, unless logprobs change by more than `_WANDERING`."""
_WANDERING = 0.05
MOST_ALONE = 8
"""How many of a run's requests are sent again, each on its own."""


def _comparable(run: JudgedRun, other: JudgedRun) -> Iterator[tuple[RequestStory, RequestStory]]:
    """The requests that both runs finished. Sampled ones count only under the same drafter and tree, with a seed."""
    same_drafts = (run.settings.drafter, run.settings.shape) == (other.settings.drafter, other.settings.shape)
    for id, story in run.stories.items():
        twin = other.stories.get(id)
        if twin is None or twin.request.prompt != story.request.prompt:
            continue
        whole = "abort" not in (story.output.finish_reason, twin.output.finish_reason)
        if whole and (story.request.sampling.greedy or (same_drafts and story.repeatable)):
            yield story, twin


def token_logits(story: RequestStory) -> Array:
    """[output tokens, vocab]: the row that each token was chosen from."""
    prompt_end = len(story.request.prompt)
    firsts = [
        event.logits[None] for admission in story.admissions for event in admission.prefills if event.end == prompt_end
    ]
    return np.concatenate([firsts[0], *(event.logits for event in story.decodes)])[: len(story.output.tokens)]


def _scores_wander(run: JudgedRun, story: RequestStory) -> bool:
    """Whether one request, alone and twice, gets scores so far apart that likely tokens often change places."""
    if Feature.LOGPROBS not in run.info.features:
        return False
    probe = Scenario.together(Request("probe", story.request.prompt, 4, logprobs=5))
    outputs = (run.subject.driver.run(run.played.asked or run.settings, probe).outputs["probe"] for _ in range(2))
    scores = ([score for row in output.top_logprobs or () for _, score in row] for output in outputs)
    return any(abs(first - second) > _WANDERING for first, second in zip(*scores, strict=False))


def _assert_seeds_decide(run: JudgedRun, other: JudgedRun, pairs: list[tuple[RequestStory, RequestStory]]) -> None:
    """Fails if nearly all seeded samples differ between two equal runs. Noise moves some, but not that many."""
    seeded = [(story, twin) for story, twin in pairs if not story.request.sampling.greedy]
    moved = [(story, twin) for story, twin in seeded if story.tokens != twin.tokens]
    unchanged = (run.settings, run.played.scenario) == (other.settings, other.played.scenario)
    enough = 4 if (run.info.precision or run.settings.dtype) in ("float64", "float32") else 24
    if unchanged and len(seeded) >= enough and len(moved) >= _MOVED_BY_NOISE * len(seeded):
        story, twin = moved[0]
        if _scores_wander(run, story):
            run.ledger.stand_ins["seeds"] = f"{NOT_JUDGED} scores that change from one run to the next"
            return
        index, claim = first_difference(twin.output.tokens, story.output.tokens), "seeded requests do not repeat"
        details = {"expected_tokens": twin.output.tokens, "actual_tokens": story.output.tokens}
        raise Failure(story.finding_at(Phase.ACCEPT, claim, index, **details))


def assert_same_tokens(run: JudgedRun, other: JudgedRun) -> None:
    """Requests with the same id and prompt have the same tokens, text and finish reason in both runs.

    Where noise is allowed, other tokens give `within_noise`, as both runs were checked. Traced logits must agree too.
    """
    limit, pairs = run.tolerance.between_settings, list(_comparable(run, other))
    if not pairs:
        raise NotExercised("the two runs have no comparable request: none with the same id and prompt")
    _assert_seeds_decide(run, other, pairs)
    for story, twin in pairs:
        ours, theirs = story.output, twin.output
        same_text = None in (ours.text, theirs.text) or ours.text == theirs.text
        if ours.tokens != theirs.tokens and limit is None and not run.tolerance.exact:
            run.ledger.within_noise = True
        elif (ours.tokens, ours.finish_reason) != (theirs.tokens, theirs.finish_reason) or not same_text:
            index = first_difference(theirs.tokens, ours.tokens)
            expected, actual = (
                f"{one.tokens[index : index + 4]}, ending by {one.finish_reason}" for one in (theirs, ours)
            )
            details = {"expected_tokens": theirs.tokens, "actual_tokens": ours.tokens}
            claim = "the output changed with a setting"
            raise Failure(story.finding_at(Phase.ACCEPT, claim, index, expected=expected, actual=actual, **details))
        elif limit is not None and run.trace and (wrong := difference(token_logits(twin), token_logits(story), limit)):
            phase = Phase.VERIFY if wrong[0] else Phase.PREFILL
            raise Failure(story.finding_at(phase, "the logits changed with a setting", wrong[0], **wrong[1]))


def _assert_same_trees(story: RequestStory, twin: RequestStory, limit: float) -> None:
    for ours, theirs in zip(story.decodes, twin.decodes, strict=False):
        scores = [dict(zip(event.tree.paths, event.tree.scores, strict=True)) for event in (ours, theirs)]
        same = scores[0].keys() == scores[1].keys()
        if not same or any(abs(score - scores[1][path]) > limit for path, score in scores[0].items()):
            picture = draw(ours.tree, theirs.tree, ours.tokens[:-1], theirs.tokens[:-1])
            claim = "a draft tree changed with a setting"
            raise Failure(story.finding(Phase.DRAFT, claim, ours.step, position=ours.root, drawing=picture))


def _assert_same_kv(story: RequestStory, twin: RequestStory, limit: float) -> None:
    ours, theirs = story.admissions[-1].released, twin.admissions[-1].released
    assert ours and theirs
    for cache, kv in ours.kv.items():
        if wrong := kv_difference(theirs.kv[cache], kv, limit):
            claim = f"the {cache} cache's KV changed with a setting"
            phase = Phase.CACHE_REUSE if wrong[0] < story.admissions[-1].admitted.hit else Phase.COMPACT
            raise Failure(story.finding(phase, claim, ours.step, position=wrong[0], **wrong[1]))


def assert_same_speculation(run: JudgedRun, other: JudgedRun) -> None:
    """`assert_same_tokens`, and as far as the engine shows them the same trees, accepted counts and KV."""
    assert_same_tokens(run, other)
    limit = run.tolerance.between_settings
    if run.played.acceptance_settings:
        return
    if not run.trace and run.drafter and limit is None:  # Both runs were held to the oracle, as far as noise allows.
        run.ledger.required.append(Evidence.FIRM_STEPS)
    if not run.trace and run.settings.drafter and (not run.drafter or run.ledger.wrong_counts):
        # Counts that a waiver frees from the oracle's must still agree with each other.
        twins = {story.request.id: twin.output for story, twin in _comparable(run, other)}
        sharp = assert_accepts_as_many(run, twins, "acceptance changed with a setting", "in the other run")
        if not sharp and any(twin.acceptance for twin in twins.values()):
            run.ledger.stand_ins["acceptance"] = f"{NOT_JUDGED} so few accepted drafts"
    if limit is None:
        return
    for story, twin in _comparable(run, other):
        if run.trace:
            _assert_same_trees(story, twin, limit)
            _assert_same_kv(story, twin, limit)
        if story.output.acceptance != twin.output.acceptance:
            expected, actual = str(twin.output.acceptance), str(story.output.acceptance)
            raise Failure(
                story.finding(Phase.DRAFT, "acceptance changed with a setting", expected=expected, actual=actual)
            )


def loss(pairs: list[tuple[RequestStory, Output, Output]], claim: str, setting: str) -> Finding | None:
    """A finding if, over the pairs with equal tokens, the first outputs accept fewer drafts than noise explains."""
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


def assert_accepts_as_many(run: JudgedRun, others: Mapping[str, Output], claim: str, setting: str) -> bool:
    """Fails if the run accepts fewer drafts than `others`. Returns whether there were enough for a loss to show.

    A drafter with a memory gains from having seen a text, so a loss counts only if a second run, after the others,
    shows it too.
    """

    def lost(outputs: Mapping[str, Output]) -> Finding | None:
        return loss([(run.stories[id], outputs[id], other) for id, other in others.items()], claim, setting)

    finding = lost(run.outputs)
    if finding and lost(run.subject.driver.run(run.played.asked or run.settings, run.played.scenario).outputs):
        raise Failure(finding)
    equal = (other for id, other in others.items() if other.tokens == run.outputs[id].tokens)
    accepted = sum(other.acceptance.accepted for other in equal if other.acceptance)
    if sharp := accepted > loss_limit(accepted):
        run.ledger.evidence[Evidence.COMPARED_DRAFTS] += accepted
    return sharp


def alone(story: RequestStory) -> Scenario:
    """A scenario of this request alone. Its id is fixed, so that runs with the same request share the result."""
    request: Request = replace(story.request, id="alone", adapter=story.adapter)
    loads = [LoadAdapter(story.adapter, story.adapter)] if story.adapter else []
    return Scenario((*loads, Submit(request)))


def assert_company_costs_nothing(run: JudgedRun, play_alone: Callable[[Settings, Scenario], Output]) -> None:
    """Neither a batch nor a cache hit may lower a request's acceptance below that of the request alone."""
    whole = (story for story in run.stories.values() if story.output.finish_reason != "abort")
    stories = [story for story in whole if story.request.sampling.greedy and story.output.acceptance]
    if len(run.stories) > 1 and not run.played.acceptance_settings:
        stories.sort(key=lambda story: -len(story.output.tokens))
        settings = run.played.asked or run.settings
        others = {story.request.id: play_alone(settings, alone(story)) for story in stories[:MOST_ALONE]}
        assert_accepts_as_many(run, others, "a batch or a hit lowers acceptance", "alone and from a cold cache")
