"""Each draft tree must be the oracle's, since verification would hide a wrong one. `draw` shows two trees as text."""

from collections.abc import Iterator

import numpy as np

from specparity.engine.requests import Tokens
from specparity.engine.trace import Decoded, DraftTree
from specparity.harness.checks.judged_run import Admission, JudgedRun, RequestStory
from specparity.harness.checks.numbers import difference, first_difference
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase


def is_tree(tree: DraftTree) -> bool:
    ordered = tree.parents[:1] == (-1,) and all(0 <= up < node for node, up in enumerate(tree.parents) if node)
    return ordered and len(set(tree.paths)) == len(tree.tokens)


def _same_shape(one: DraftTree, other: DraftTree) -> bool:
    return set(one.paths) == set(other.paths) and set(one.expanded) == set(other.expanded)


def expected_trees(run: JudgedRun, story: RequestStory, admission: Admission) -> list[tuple[Decoded, DraftTree]]:
    """Each step with the oracle's tree. Where they differ within noise, near-ties are decided as the engine did."""
    assert run.drafter is not None
    events = [event for event in admission.decodes if is_tree(event.tree) and event.root < len(story.tokens)]
    drafter, shape, routing = run.drafter, run.settings.shape, run.forced(admission)
    roots = tuple(event.root for event in events)
    trees = [proposal.tree for proposal in drafter.trees(story.tokens, story.adapter, roots, shape, routing)]
    apart = [index for index, event in enumerate(events) if not _same_shape(event.tree, trees[index])]
    if apart and not run.tolerance.exact:
        roots, lean = tuple(roots[index] for index in apart), tuple(events[index].tree for index in apart)
        leaning = drafter.trees(story.tokens, story.adapter, roots, shape, routing, lean, run.tolerance.draft)
        for index, proposal in zip(apart, leaning, strict=True):
            trees[index] = proposal.tree
        run.within_noise = True
    return list(zip(events, trees, strict=True))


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


def _judge(run: JudgedRun, story: RequestStory, event: Decoded, expected: DraftTree) -> Finding | None:
    actual, details = event.tree, {}
    if not np.isfinite(actual.scores).all():
        claim = "a draft's score is not finite"
    elif actual.tokens[0] != expected.tokens[0]:
        claim = "the tree's root is not the last committed token"
        details = {"expected": f"token {expected.tokens[0]}", "actual": f"token {actual.tokens[0]}"}
    elif not _same_shape(actual, expected):
        claim = "the draft tree is not the oracle's"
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
    return story.finding(Phase.DRAFT, claim, event.step, position=event.root, drawing=picture, **details)


def trees_match(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values() if run.drafter else ():
        for event in story.decodes:
            run.evidence[Evidence.EMPTY_DRAFTS] += len(event.tree.tokens) == 1
            if not is_tree(event.tree):
                claim = "the drafts do not form a tree"
                yield story.finding(Phase.DRAFT, claim, event.step, position=event.root, actual=str(event.tree))
        for admission in story.admissions:
            findings = (_judge(run, story, *pair) for pair in expected_trees(run, story, admission))
            if finding := next(filter(None, findings), None):
                yield finding


def draw(actual: DraftTree, expected: DraftTree, actual_path: Tokens, expected_path: Tokens) -> str:
    """Both trees in one, with each node's path score, and the two accepted paths marked."""
    ours, theirs = (dict(zip(tree.paths, tree.scores, strict=True)) for tree in (expected, actual))
    scores = ours | theirs

    def notes(path: Tokens) -> Iterator[str]:
        if path not in ours or path not in theirs:
            yield "missing" if path in ours else "not in the oracle's tree"
        elif f"{ours[path]:.3f}" != f"{theirs[path]:.3f}":
            yield f"the oracle scores {ours[path]:.3f}"
        for name, taken in (("expected path", expected_path), ("actual path", actual_path)):
            if taken[: len(path)] == path:
                yield name

    def below(parent: Tokens, indent: str) -> Iterator[str]:
        children = sorted((path for path in scores if path and path[:-1] == parent), key=lambda path: -scores[path])
        for path in children:
            last, remarks = path == children[-1], ", ".join(notes(path))
            node = f"{indent}{'`-' if last else '|-'} {path[-1]} ({scores[path]:.3f})"
            yield f"{node:<28}<- {remarks}" if remarks else node
            yield from below(path, indent + ("   " if last else "|  "))

    return "\n".join([f"root {actual.tokens[0]}", *below((), "")])
