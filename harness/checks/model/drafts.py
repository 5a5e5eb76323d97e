"""Each draft tree must be the oracle's, since verification would hide a wrong one. `draw` shows two trees as text."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from specparity.engine.requests import Tokens
from specparity.engine.trace import Decoded, DraftTree
from specparity.harness.checks.judged_run import Admission, JudgedRun, RequestStory
from specparity.harness.checks.numbers import difference, first_difference
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.harness.oracle import Proposal

WRONG_TREE = "the draft tree is not the oracle's"


def is_tree(tree: DraftTree) -> bool:
    ordered = tree.parents[:1] == (-1,) and all(0 <= up < node for node, up in enumerate(tree.parents) if node)
    return ordered and len(set(tree.paths)) == len(tree.tokens)


def _same_shape(actual: DraftTree, expected: DraftTree) -> bool:
    if actual.scores:
        return set(actual.paths) == set(expected.paths) and set(actual.expanded) == set(expected.expanded)
    # A server may cut a step's drafts short, as at a length limit. The check on its counts says whether it may.
    is_chain = len(expected.paths) == 1 + max(map(len, expected.paths))
    cut_short = len(actual.paths) == 1 or is_chain
    return set(actual.paths) <= set(expected.paths) if cut_short else set(actual.paths) == set(expected.paths)


def _with_beam(tree: DraftTree) -> DraftTree:
    """A probe shows only the kept nodes, so those with children stand in for the expanded ones."""
    return tree if tree.scores else replace(tree, expanded=tuple({path[:-1] for path in tree.paths if path[1:]}))


def _follows_another_beam(actual: DraftTree, proposal: Proposal) -> bool:
    """Whether a probe's tree lacks only children of nodes that narrowly made the oracle's beam."""
    if actual.scores or len(actual.paths) != len(proposal.tree.paths):
        return False
    missing = set(proposal.tree.paths) - set(actual.paths)
    doubtful = (any(path[:depth] in proposal.narrowly_expanded for depth in range(len(path))) for path in missing)
    return bool(missing) and all(doubtful)


def expected_trees(run: JudgedRun, story: RequestStory, admission: Admission) -> list[tuple[Decoded, DraftTree]]:
    """Each step with the oracle's tree. Where they differ within noise, near-ties are decided as the engine did."""
    assert run.drafter is not None
    events = [event for event in admission.decodes if is_tree(event.tree) and event.root < len(story.tokens)]
    drafter, shape, routing = run.drafter, run.settings.shape, run.forced(admission)
    roots = tuple(event.root for event in events)
    proposals = list(drafter.trees(story.tokens, story.adapter, roots, shape, routing))
    if not run.trace:
        firm = (
            one.margin > run.tolerance.draft and event.tree.paths[1:]
            for event, one in zip(events, proposals, strict=True)
        )
        run.evidence[Evidence.FIRM_STEPS] += sum(map(bool, firm))
    apart = [index for index, event in enumerate(events) if not _same_shape(event.tree, proposals[index].tree)]
    if apart and not run.tolerance.exact:
        roots, own = tuple(roots[index] for index in apart), tuple(_with_beam(events[index].tree) for index in apart)
        closest = drafter.trees(story.tokens, story.adapter, roots, shape, routing, own, run.tolerance.draft)
        for index, proposal in zip(apart, closest, strict=True):
            proposals[index] = proposal
        run.within_noise = True
    pairs = zip(events, proposals, strict=True)
    return [(event, proposal.tree) for event, proposal in pairs if not _follows_another_beam(event.tree, proposal)]


def _following(run: JudgedRun, story: RequestStory, event: Decoded) -> Tokens:
    """What should come after the root: the committed tokens, up to the right one in place of the first wrong one."""
    tokens = max(story.tokens[event.root + 1 :], event.tokens, key=len)  # A stop cuts the output, not the path.
    if not story.request.sampling.greedy or not story.output.tokens:
        return tokens
    best = tuple(run.scores(story).ids[event.root + 1 - len(story.request.prompt) :, 0].tolist())
    same = first_difference(best, tokens)
    return best[: same + 1] if same < len(best) else tokens


def drawing(run: JudgedRun, story: RequestStory, event: Decoded, expected: DraftTree) -> str:
    from specparity.harness.oracle import accepted_path  # torch comes with it, which an outside engine does without

    taken = tuple(event.tree.tokens[node] for node in event.path[1:] if 0 <= node < len(event.tree.tokens))
    return draw(event.tree, expected, taken, accepted_path(expected, _following(run, story, event)))


def count_later_branches(run: JudgedRun, event: Decoded, scored: DraftTree) -> None:
    """Counts a step in which some accepted node is not its parent's likeliest child: a chain would have stopped."""
    scores, shape = dict(zip(scored.paths, scored.scores, strict=True)), run.settings.shape
    taken = [event.tree.paths[node] for node in event.path[1:] if 0 <= node < len(event.tree.tokens)]
    if any(path and path[:-1] == node[:-1] and scores[path] > scores[node] for node in taken for path in scores):
        in_batch = sum(other.step == event.step for story in run.stories.values() for other in story.decodes) > 1
        run.evidence[Evidence.OFF_FIRST_BRANCH] += 1
        run.evidence[Evidence.OFF_FIRST_BRANCH_IN_BATCH] += in_batch and shape.num_draft_tokens != shape.num_steps + 1


def _judge(run: JudgedRun, story: RequestStory, event: Decoded, expected: DraftTree) -> Finding | None:
    actual, details, phase = event.tree, {}, Phase.DRAFT
    if not np.isfinite(actual.scores).all():
        claim = "a draft's score is not finite"
    elif actual.tokens[0] != expected.tokens[0]:
        claim = "the tree's root is not the last committed token"
        details = {"expected": f"token {expected.tokens[0]}", "actual": f"token {actual.tokens[0]}"}
    elif not _same_shape(actual, expected):
        claim = WRONG_TREE
        # The root's children are scored by the pass with which the drafter caught up. A probe shows no more of it.
        if not actual.scores and any(len(path) == 1 for path in set(actual.paths) - set(expected.paths)):
            first_level = {path for path in expected.paths if len(path) == 1}
            phase = Phase.DRAFT_EXTEND if first_level - set(actual.paths) else phase
    elif not actual.scores:
        count_later_branches(run, event, expected)
        return None
    else:
        scores, depths = (
            dict(zip(expected.paths, expected.scores, strict=True)),
            [len(path) or 1 for path in actual.paths],
        )
        per_token = np.array([[scores[path] for path in actual.paths], actual.scores]) / depths
        if not (wrong := difference(per_token[0], per_token[1], min(run.tolerance.logprob, run.tolerance.draft))):
            return None
        claim, details = "a draft's score is not the oracle's", wrong[1]
    picture = drawing(run, story, event, expected)
    return story.finding(phase, claim, event.step, position=event.root, drawing=picture, **details)


def trees_match(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values() if run.settings.drafter else ():
        run.evidence[Evidence.EMPTY_DRAFTS] += sum(len(event.tree.tokens) == 1 for event in story.decodes)
    for story in run.stories.values() if run.drafter and not run.played.acceptance_settings else ():
        for event in story.decodes:
            if not is_tree(event.tree):
                claim = "the drafts do not form a tree"
                yield story.finding(Phase.DRAFT, claim, event.step, position=event.root, actual=str(event.tree))
        drawn = run.info.drafts_follow_sampling and not story.request.sampling.greedy
        for admission in () if drawn else story.admissions:
            findings = (_judge(run, story, *pair) for pair in expected_trees(run, story, admission))
            if finding := next(filter(None, findings), None):
                yield finding


def draw(actual: DraftTree, expected: DraftTree, actual_path: Tokens, expected_path: Tokens) -> str:
    """Both trees in one, with each node's path score, and the two accepted paths marked."""
    ours: dict[Tokens, Any]
    ours, theirs = (dict(zip_longest(tree.paths, tree.scores)) for tree in (expected, actual))
    theirs = {path: ours.get(path) if score is None else score for path, score in theirs.items()}
    scores = ours | theirs

    def notes(path: Tokens) -> Iterator[str]:
        if path not in ours or path not in theirs:
            yield "missing" if path in ours else "not in the oracle's tree"
        elif ours[path] is not None and f"{ours[path]:.3f}" != f"{theirs[path]:.3f}":
            yield f"the oracle scores {ours[path]:.3f}"
        for name, taken in (("expected path", expected_path), ("actual path", actual_path)):
            if taken[: len(path)] == path:
                yield name

    def below(parent: Tokens, indent: str) -> Iterator[str]:
        children = [path for path in scores if path and path[:-1] == parent]
        children.sort(key=lambda path: math.inf if scores[path] is None else -scores[path])
        for path in children:
            last, remarks = path == children[-1], ", ".join(notes(path))
            node = f"{indent}{'`-' if last else '|-'} {path[-1]}" + (
                "" if scores[path] is None else f" ({scores[path]:.3f})"
            )
            yield f"{node:<28}<- {remarks}" if remarks else node
            yield from below(path, indent + ("   " if last else "|  "))

    return "\n".join([f"root {actual.tokens[0]}", *below((), "")])
