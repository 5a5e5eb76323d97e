"""The accepted drafts that an engine reports are the oracle's. Without a trace, nothing else shows its drafter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from specparity.engine.errors import InputError
from specparity.engine.requests import Acceptance, Request, Tokens
from specparity.engine.settings import OWN_DRAFTER
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.tolerance import loss_limit
from specparity.harness.core.verdicts import EngineError, Failure, Finding, NotExercised, Phase, Unsupported

if TYPE_CHECKING:
    from specparity.harness.oracle.acceptance import Comparison

    Compared = list[tuple[RequestStory, Comparison]]

CLAIM = "the accepted drafts are not the oracle's"
_UNCOUNTED_AFTER_A_PREEMPTION = 2
"""Tokens that may belong to no step: one from the resumed prefill, and one from a step without drafts after it."""


def _lookahead(run: JudgedRun, story: RequestStory) -> Tokens:
    """The tokens past an output's end that its last step may have accepted.

    A near-tie among those is the engine's to decide, so they stop before the first.
    """
    assert run.oracle is not None
    request = Request("lookahead", story.tokens, run.settings.num_steps + 1, ignore_eos=True)
    lookahead = run.oracle.generate(request, story.adapter)
    best = run.oracle.score(request, lookahead, story.adapter).logprobs
    tied = (index for index, row in enumerate(best) if row[0] - row[1] < run.tolerance.regret)
    return lookahead[: next(tied, None)]


def _preemptions(run: JudgedRun) -> int:
    """How many preemptions a request may have had. Without a counter, one if the case has limited the pool."""
    if run.trace:
        return 0
    return run.played.counters.get(Evidence.PREEMPTIONS, int(run.settings.max_total_tokens is not None))


def _compared(run: JudgedRun, past_the_end: bool) -> Compared:
    """Compares each request's counts with the oracle's. Drafts depend only on earlier tokens, so samples count too."""
    from specparity.harness.oracle.acceptance import (
        Continuation,
        compare,  # torch comes with these
    )

    assert run.drafter is not None
    compared, uncounted = [], _UNCOUNTED_AFTER_A_PREEMPTION * _preemptions(run) + run.info.clips_last_step
    for story in run.stories.values():
        request, output = story.request, story.output
        shaped = run.info.drafts_follow_sampling and not story.plain_greedy
        if output.acceptance is None or output.finish_reason == "abort" or shaped:
            continue
        lookahead = _lookahead(run, story) if past_the_end and story.plain_greedy else ()
        # Where the first pass drafts, the prompt's last token is the first root.
        start, place = len(request.prompt) - run.info.drafts_in_first_pass, f"request {request.id}"
        try:
            tokens = story.tokens[:start], story.tokens[start:]
            one = Continuation(*tokens, lookahead, output.acceptance, place, "", story.adapter, uncounted)
        except InputError as error:
            raise EngineError(f"the engine contradicts itself in {error}") from error
        comparison = compare(run.drafter, run.settings.shape, one, run.tolerance.draft, measured=True)
        assert comparison is not None
        compared.append((story, comparison))
    return compared


def _in_its_terms(comparison: Comparison, reported: Acceptance) -> tuple[str, str]:
    counts = [step.expected for step in comparison.walk]
    if reported.per_step is not None:
        return f"{counts} by step", f"{list(reported.per_step)} by step"
    if reported.histogram is not None:
        bins = [counts.count(drafts) for drafts in range(max(counts, default=0) + 1)]
        return f"{bins} steps with 0, 1, ... drafts", f"{list(reported.histogram)} steps with 0, 1, ... drafts"
    return f"{sum(counts)} in all", f"{reported.accepted} in all"


def _findings(compared: Compared) -> Iterator[Finding]:
    """Each differing count that no near-tie explains. Near-ties go both ways, so the total must stay close too."""
    reported = 0
    for story, comparison in compared:
        assert story.output.acceptance is not None
        reported += story.output.acceptance.accepted
        if wrong := [difference for difference in comparison.differences if not difference.near_tie]:
            expected, actual = _in_its_terms(comparison, story.output.acceptance)
            step = None if wrong[0].step is None else wrong[0].step + 1  # In a finding, step 0 is start-up.
            if step == len(story.output.acceptance.per_step or ()) and story.output.finish_reason == "length":
                actual += "; if only last steps differ, the client may have to set clips_last_step"
            yield story.finding(Phase.DRAFT, CLAIM, step, expected=expected, actual=actual, margin=wrong[0].margin)
    least, most = (sum(comparison.accepted[end] for _, comparison in compared) for end in (0, -1))
    least, most = least - loss_limit(least), most + loss_limit(most)
    if not least <= reported <= most:
        yield Finding(
            Phase.DRAFT, f"{CLAIM} on average", expected=f"{least} to {most} in all", actual=f"{reported} in all"
        )


def _later_branches(run: JudgedRun, story: RequestStory, comparison: Comparison) -> int:
    """The steps at which the engine accepted more drafts than a chain would have given."""
    from specparity.harness.oracle import accepted_path

    assert run.drafter is not None
    roots = tuple(len(story.request.prompt) - run.info.drafts_in_first_pass + step.index for step in comparison.walk)
    chains = run.drafter.trees(story.tokens, story.adapter, roots, run.settings.as_chain().shape)
    return sum(
        step.expected > len(accepted_path(chain.tree, story.tokens[root + 1 :]))
        for step, chain, root in zip(comparison.walk, chains, roots, strict=True)
    )


def _count(compared: Compared, evidence: dict[str, int]) -> None:
    for _, comparison in compared:
        evidence[Evidence.COUNTED_REQUESTS] += bool(comparison.steps and not comparison.differences)
        evidence[Evidence.COUNTED_STEPS] += comparison.steps
        evidence[Evidence.FIRM_STEPS] += comparison.firm_steps


def acceptance_is_the_oracles(run: JudgedRun) -> Iterator[Finding]:
    """Checks the reported counts of a run without a trace. With a trace, the trees themselves are checked."""
    if run.trace or run.drafter is None or run.played.acceptance_settings:
        return
    compared = _compared(run, past_the_end=False)
    yield from _findings(compared)
    _count(compared, run.evidence)
    for story, comparison in compared:
        run.within_noise |= bool(comparison.differences)
        if run.settings.topk > 1 and not comparison.differences:
            run.evidence[Evidence.OFF_FIRST_BRANCH] += _later_branches(run, story, comparison)


def own_drafts_are_accepted(run: JudgedRun) -> Iterator[Finding]:
    """A target that drafts a chain for itself is never wrong, so this needs no oracle.

    A step may lose its drafts to a near-tie in the output, and the last step to the output's end.
    """
    if run.settings.drafter != OWN_DRAFTER or run.settings.topk > 1 or run.played.acceptance_settings:
        return
    for story in run.stories.values():
        counts, steps = story.output.acceptance, run.settings.num_steps
        if not (counts and counts.drafted and story.plain_greedy) or story.adapter or run.settings.draft_config:
            continue
        rows = run.scores(story).logprobs[1:]
        near = min(run.tolerance.regret, run.tolerance.draft)
        ties = int((rows[:, 0] - rows[:, 1] <= near).sum()) if rows.shape[1] > 1 else 0
        least = counts.drafted - steps * (ties + 1)
        # A trace, or the oracle with counts by step, holds each draft to its own margin.
        by_token = run.trace or (run.drafter and counts.per_step)
        run.evidence[Evidence.CERTAIN_DRAFTS] += min(len(rows) - ties, counts.drafted) if by_token else max(least, 0)
        if counts.accepted < least:
            claim, expected = "the target rejected its own drafts", f"{least} or more of {counts.drafted} accepted"
            yield story.finding(Phase.DRAFT, claim, expected=expected, actual=str(counts.accepted))


def assert_acceptance_is_the_oracles(run: JudgedRun) -> None:
    """The reported accepted drafts equal the oracle's, last steps included. Call `needs(Feature.ORACLE)` first."""
    if run.drafter is None:
        raise Unsupported(
            "the oracle does not know this engine's drafter; it needs bundled = true, or --oracle --draft"
        )
    if names := ", ".join(run.played.acceptance_settings):
        raise Unsupported(f"the oracle cannot say what is accepted under the engine's {names}")
    if not (compared := _compared(run, past_the_end=not run.info.clips_last_step)):
        raise NotExercised("the engine reported no acceptance for any greedy request")
    if finding := next(_findings(compared), None):
        raise Failure(run.wrong_counts or finding)  # A probe's finding, kept for a waiver, says more.
    run.ledger.within_noise |= any(comparison.differences for _, comparison in compared)
    if run.trace or not run.ledger.evidence[Evidence.COUNTED_STEPS]:  # The check on every run has not counted them.
        _count(compared, run.ledger.evidence)
    if not run.trace:
        run.ledger.required.append(Evidence.FIRM_STEPS)
