"""Each pass of the target gives the oracle's logits, and each step accepts the path that they call for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from specparity.engine.trace import Decoded
from specparity.harness.checks.judged_run import Admission, JudgedRun, RequestStory
from specparity.harness.checks.model.drafts import drawing, is_tree
from specparity.harness.checks.numbers import difference, first_difference
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def _prefill(run: JudgedRun, story: RequestStory, admission: Admission, logits: Array) -> Iterator[Finding]:
    position, longest = admission.admitted.hit, run.settings.chunk_size or len(story.tokens)
    end = story.prefill_end(admission.admitted.known)
    for event in admission.prefills:
        least = position + 1 if run.settings.chunk_size else end
        if event.start != position or not least <= event.end <= min(end, position + longest):
            claim, expected = "a chunk has the wrong bounds", f"up to {longest} tokens from {position}, within {end}"
            yield story.finding(
                Phase.PREFILL, claim, event.step, expected=expected, actual=f"{event.start} to {event.end}"
            )
            return
        position = event.end
        expected_row = logits[position - 1 : position]
        if len(expected_row) and (wrong := difference(expected_row, event.logits[None], run.tolerance.logprob)):
            claim = "a prefill's logits are not the oracle's"
            yield story.finding(Phase.PREFILL, claim, event.step, position=position - 1, **wrong[1])
    run.evidence[Evidence.CHUNKED] += len(admission.prefills) > 1


def _walk(story: RequestStory, event: Decoded) -> Finding | None:
    """What is wrong with the accepted path and the tokens, given the tree and the engine's own logits."""
    tree, path, tokens = event.tree, event.path, event.tokens

    def found(phase: Phase, claim: str, expected: str, offset: int = 0, margin: float | None = None) -> Finding:
        values = {"expected": expected, "actual": f"nodes {path}, tokens {tokens}", "margin": margin}
        return story.finding(phase, claim, event.step, position=event.root + offset, **values)

    nodes = range(len(tree.tokens))
    if path[:1] != (0,) or not all(node in nodes and tree.parents[node] == up for up, node in pairwise(path)):
        return found(Phase.ACCEPT, "the accepted nodes are not a path from the root", f"parents {tree.parents}")
    if (drafts := tuple(tree.tokens[node] for node in path[1:])) != tokens[:-1]:
        claim = "the committed tokens are not those of the accepted path"
        return found(Phase.COMPACT, claim, f"tokens {drafts}, then the bonus token")
    if story.plain_greedy and (best := tuple(event.logits.argmax(1).tolist())) != tokens:
        at, claim = first_difference(best, tokens), "a committed token is not the best of its own logits"
        lost = float(event.logits[at].max() - event.logits[at, tokens[at]])
        return found(Phase.ACCEPT, claim, f"tokens {best[: at + 1]}", at, lost)
    if tokens in tree.paths:
        claim = "a draft that equals the target's choice was not accepted"
        return found(Phase.ACCEPT, claim, f"nodes {(*path, tree.paths.index(tokens))}")
    return None


def _decode(run: JudgedRun, story: RequestStory, event: Decoded, logits: Array) -> Iterator[Finding]:
    def found(phase: Phase, claim: str, offset: int = 0) -> Finding:
        return story.finding(phase, claim, event.step, position=event.root + offset)

    for name, rows in event.finite.items():
        if not all(rows):
            phase = Phase.DRAFT_EXTEND if name == "draft_extend" else Phase.VERIFY
            bad = [row for row, finite in enumerate(rows) if not finite]
            yield replace(found(phase, "a row of a live request is not finite"), actual=f"rows {bad} of {len(rows)}")
    kept = story.tokens[event.root + 1 :][: len(event.tokens)]
    if not is_tree(event.tree):
        return
    if fault := _walk(story, event):
        yield fault
    elif not kept or kept != event.tokens[: len(kept)]:
        finding = found(Phase.STOP, "the output is not what the step committed")
        yield replace(finding, expected=f"tokens {event.tokens}", actual=f"tokens {kept}")
    expected = logits[event.root :][: len(kept)]
    # After a wrong walk, only the root's row still follows the same tokens as the oracle's.
    expected = expected[:1] if fault else expected
    if wrong := difference(expected, event.logits[: len(expected)], run.tolerance.logprob):
        yield replace(found(Phase.VERIFY, "a verified node's logits are not the oracle's", wrong[0]), **wrong[1])


def _progress(story: RequestStory, admission: Admission) -> Iterator[Finding]:
    root = story.prefill_end(admission.admitted.known)
    for event in admission.decodes:
        if event.root != root:
            claim = "a step does not start where the last one ended"
            yield story.finding(Phase.ACCOUNTING, claim, event.step, expected=str(root), actual=str(event.root))
        root = event.root + len(event.tokens)


def passes_match(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values():
        for admission in story.admissions:
            logits = run.reading(story, admission).logits
            yield from _prefill(run, story, admission, logits)
            yield from _progress(story, admission)
            for event in admission.decodes:
                if findings := list(_decode(run, story, event, logits)):
                    picture = drawing(run, story, event, event.tree) if is_tree(event.tree) else None
                    yield from (replace(finding, drawing=picture) for finding in findings)
                    break
        if story.plain_greedy and story.output.tokens and story.admissions:
            last = [
                event
                for admission in story.admissions
                for event in admission.prefills
                if event.end == len(story.request.prompt)
            ]
            if last and (best := (row := last[0].logits).argmax()) != (token := story.output.tokens[0]):
                values = {
                    "expected": f"token {best}",
                    "actual": f"token {token}",
                    "margin": float(row[best] - row[token]),
                }
                yield story.finding_at(Phase.PREFILL, "the first token is not the best of its own logits", 0, **values)


def _leaves_first_branch(event: Decoded) -> bool:
    """Whether some accepted node is not its parent's likeliest child, so that a chain would have stopped there."""
    tree = event.tree
    return any(
        up == tree.parents[node] and score > tree.scores[node]
        for node in event.path[1:]
        for up, score in zip(tree.parents, tree.scores, strict=True)
    )


def acceptance_is_reported(run: JudgedRun) -> Iterator[Finding]:
    """The counts in an output are those of its steps."""
    shape, evidence = run.settings.shape, run.evidence
    batch_sizes = Counter(event.step for story in run.stories.values() for event in story.decodes)
    for story in run.stories.values() if run.settings.drafter else ():
        events = [event for event in story.decodes if is_tree(event.tree) and max(event.path) < len(event.tree.tokens)]
        per_step = tuple(len(event.tokens) - 1 for event in story.decodes)
        expected = sum(per_step), sum(len(event.tree.tokens) - 1 for event in story.decodes), per_step
        said = story.output.acceptance
        actual = said and (said.accepted, said.drafted, said.per_step)
        if actual != expected:
            claim = "the reported acceptance is not that of the steps"
            yield story.finding(Phase.ACCOUNTING, claim, expected=str(expected), actual=str(actual))
        for event in filter(_leaves_first_branch, events):
            evidence[Evidence.OFF_FIRST_BRANCH] += 1
            wide = shape.num_draft_tokens != shape.num_steps + 1
            evidence[Evidence.OFF_FIRST_BRANCH_IN_BATCH] += wide and batch_sizes[event.step] > 1
