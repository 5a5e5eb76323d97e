"""The accepted drafts that an engine reports are the oracle's. Without a trace, nothing else shows its drafter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from specparity.engine.errors import InputError
from specparity.engine.requests import Acceptance, Request, Tokens
from specparity.harness.checks.inquiry import Inquiry, Story
from specparity.harness.evidence import Evidence
from specparity.harness.tolerance import loss_limit
from specparity.harness.verdicts import EngineError, Failure, Finding, NotExercised, Phase

if TYPE_CHECKING:
    from specparity.harness.acceptance.comparing import Comparison

CLAIM = "the accepted drafts are not the oracle's"


def _following(run: Inquiry, story: Story) -> Tokens:
    """The output, and the tokens past its end that the last step may have accepted.

    A near-tie among those is the engine's to decide, so they stop before the first.
    """
    assert run.oracle is not None
    request = Request("lookahead", story.tokens, run.settings.num_steps + 1, ignore_eos=True)
    lookahead = run.oracle.generate(request, None)
    best = run.oracle.score(request, lookahead, None).logprobs
    tied = (index for index, row in enumerate(best) if row[0] - row[1] < run.tolerance.regret)
    return story.output.tokens + lookahead[: next(tied, None)]


def _compared(run: Inquiry) -> Iterator[tuple[Story, Comparison]]:
    from specparity.harness.acceptance.comparing import compare  # torch comes with these
    from specparity.harness.acceptance.continuations import Continuation

    assert run.drafter is not None
    noise = 2 * run.tolerance.logprob * run.settings.num_steps
    for story in run.stories.values():
        tokens, reported = story.output.tokens, story.output.acceptance
        if story.plain_greedy and not story.adapter and story.output.finish_reason != "abort":
            lookahead = _following(run, story)[len(tokens) :]
            try:
                one = Continuation(story.request.prompt, tokens, lookahead, reported, f"request {story.request.id}")
            except InputError as error:
                raise EngineError(f"the engine contradicts itself in {error}") from error
            if comparison := compare(run.drafter, run.settings.shape, one, noise):
                yield story, comparison


def _oracles_steps(run: Inquiry, story: Story) -> list[tuple[int, int]]:
    """For each step, the drafts accepted from its tree, and those that its first branch alone would have given."""
    from specparity.harness.oracle import accepted_path

    assert run.drafter is not None
    following, start = _following(run, story), len(story.request.prompt)
    roots, tokens = tuple(range(start, len(story.tokens) - 1)), story.request.prompt + following
    trees, chains = (run.drafter.trees(tokens, None, roots, s.shape) for s in (run.settings, run.settings.as_chain()))
    steps, at = [], 0
    while at < len(roots):
        tree, chain = (len(accepted_path(one[at].tree, following[at + 1 :])) for one in (trees, chains))
        steps.append((tree, chain))
        at += tree + 1
    return steps


def _in_its_terms(counts: list[int], reported: Acceptance) -> tuple[str, str]:
    if reported.per_step is not None:
        return f"{counts} by step", f"{list(reported.per_step)} by step"
    if reported.histogram is not None:
        bins = [counts.count(drafts) for drafts in range(max(counts, default=0) + 1)]
        return f"{bins} steps with 0, 1, ... drafts", f"{list(reported.histogram)} steps with 0, 1, ... drafts"
    return f"{sum(counts)} in all", f"{reported.accepted} in all"


def count_later_branches(run: Inquiry) -> None:
    """Where the engine's counts are the oracle's, it has taken the oracle's paths."""
    for story, comparison in _compared(run):
        if not comparison.differences:
            run.evidence[Evidence.OFF_FIRST_BRANCH] += sum(tree > chain for tree, chain in _oracles_steps(run, story))


def assert_acceptance_is_the_oracles(run: Inquiry) -> None:
    """Near-ties excuse a difference, but they win as often as they lose."""
    compared, due, reported = list(_compared(run)), 0, 0
    if not compared:
        raise NotExercised("the engine reported no acceptance for any greedy request")
    for story, comparison in compared:
        acceptance, counts = story.output.acceptance, [tree for tree, _ in _oracles_steps(run, story)]
        assert acceptance is not None
        if wrong := [difference for difference in comparison.differences if not difference.near_tie]:
            expected, actual = _in_its_terms(counts, acceptance)
            details = {"expected": expected, "actual": actual, "margin": wrong[0].margin}
            step = None if wrong[0].step is None else wrong[0].step + 1  # In a finding, step 0 is start-up.
            raise Failure(story.finding(Phase.DRAFT, CLAIM, step, **details))
        due, reported = due + sum(counts), reported + acceptance.accepted
        run.ledger.evidence[Evidence.COUNTED_REQUESTS] += bool(comparison.steps and not comparison.differences)
        run.ledger.evidence[Evidence.COUNTED_STEPS] += comparison.steps
        run.ledger.within_noise |= bool(comparison.differences)
    if abs(reported - due) > (limit := loss_limit(due)):
        expected = f"{due - limit} to {due + limit} in all"
        raise Failure(Finding(Phase.DRAFT, f"{CLAIM} on average", expected=expected, actual=f"{reported} in all"))
