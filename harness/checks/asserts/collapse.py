"""Acceptance does not collapse. This needs no oracle and no recording, so its limits are coarse: a share of a rate."""

from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.numbers import first_difference
from specparity.harness.core.evidence import NOT_JUDGED, Evidence
from specparity.harness.core.verdicts import Failure, Phase

NEARLY_NEVER = 0.02
"""A rate of acceptance below which a drafter only costs time."""
ENOUGH_TRIES = 100
"""A drafter that is right one time in five stays below `NEARLY_NEVER` in so many with a chance under 1e-8."""
COLLAPSE = 4
"""Accepting this many times fewer drafts on the same text is a collapse."""
ENOUGH_DRAFTS = 16


def _unjudged(run: JudgedRun, what: str, why: str) -> None:
    run.ledger.stand_ins[f"a collapse {what}"] = f"{NOT_JUDGED} {why}"


def _accepted(story: RequestStory) -> int:
    return story.output.acceptance.accepted if story.output.acceptance else 0


def assert_drafter_works(run: JudgedRun) -> None:
    """The drafter is accepted more than nearly never, and at every depth that it drafts where steps are listed."""
    for story in run.stories.values():
        if (counts := story.output.acceptance) is None:
            continue
        tokens, steps, drafted = len(story.output.tokens), counts.steps_by_count, counts.drafted or 0
        if min(tokens, drafted) >= ENOUGH_TRIES and counts.accepted < NEARLY_NEVER * min(tokens, drafted):
            actual = f"{counts.accepted} of {drafted} drafts in {tokens} tokens"
            raise Failure(
                story.finding(Phase.DRAFT, "the drafter is broken: it is nearly never accepted", actual=actual)
            )
        if not steps:
            _unjudged(run, "by depth", "an engine that lists no steps")
            continue
        deepest = drafted // steps.total() if run.settings.topk == 1 else run.settings.num_steps
        for depth in range(1, deepest):
            reached, passed = (sum(n for count, n in steps.items() if count >= least) for least in (depth, depth + 1))
            if reached >= ENOUGH_TRIES and passed < NEARLY_NEVER * reached:
                actual = f"{passed} of the {reached} steps that accepted draft {depth} also accepted the next"
                raise Failure(story.finding(Phase.DRAFT, "acceptance collapses with depth", actual=actual))


def assert_no_collapse(run: JudgedRun, usual: JudgedRun, what: str, before: JudgedRun | None = None) -> None:
    """The one request of `run` accepts at least a quarter as many drafts as that of `usual`, on the same text.

    `what` ends the claim "acceptance collapses". `before` is the start of `run`'s output alone, and is taken off it.
    """
    (story,), (twin,) = run.stories.values(), usual.stories.values()
    start = next(iter(before.stories.values())) if before else None
    tokens = story.output.tokens[len(start.output.tokens) if start else 0 :]
    same_start = start is None or story.output.tokens[: len(start.output.tokens)] == start.output.tokens
    expected, accepted = _accepted(twin), _accepted(story) - (_accepted(start) if start else 0)
    if not same_start or 2 * first_difference(tokens, twin.output.tokens) < len(tokens):
        _unjudged(run, what, "outputs that differ")
    elif expected < ENOUGH_DRAFTS:
        _unjudged(run, what, "so few accepted drafts")
    elif accepted * COLLAPSE < expected:
        details = {"expected": f"about {expected} accepted drafts", "actual": str(accepted)}
        raise Failure(story.finding(Phase.DRAFT, f"acceptance collapses {what}", None, **details))
    else:
        run.ledger.evidence[Evidence.COMPARED_DRAFTS] += expected
