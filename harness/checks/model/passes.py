"""Each pass of the target gives the oracle's logits, and each step accepts the path that they call for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from specparity.engine.requests import Tokens
from specparity.engine.trace import Decoded
from specparity.harness.checks.judged_run import Admission, JudgedRun, RequestStory
from specparity.harness.checks.model.drafts import count_later_branches, drawing, is_tree
from specparity.harness.checks.numbers import difference, first
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array


def _prefill(run: JudgedRun, story: RequestStory, admission: Admission, logits: Array) -> Iterator[Finding]:
    position, longest = admission.admitted.hit, run.settings.chunk_size or len(story.tokens)
    end = story.prefill_end(admission.admitted.known)
    for event in admission.prefills:
        least = position + 1 if run.settings.chunk_size else end
        # How a prompt is cut, and whether a resumed request reads its last token too, is each engine's own choice.
        if event.start != position or (run.trace and not least <= event.end <= min(end, position + longest)):
            claim, expected = "a chunk has the wrong bounds", f"up to {longest} tokens from {position}, within {end}"
            yield story.finding(
                Phase.PREFILL, claim, event.step, expected=expected, actual=f"{event.start} to {event.end}"
            )
            return
        position = event.end
        expected_row = logits[position - 1 : position] if event.logits.size else logits[:0]
        if len(expected_row) and (wrong := difference(expected_row, event.logits[None], run.tolerance.logprob)):
            claim = "a prefill's logits are not the oracle's"
            yield story.finding(Phase.PREFILL, claim, event.step, position=position - 1, **wrong[1])
    run.evidence[Evidence.CHUNKED] += len(admission.prefills) > 1


def _first_not_best(run: JudgedRun, logits: Array, tokens: Tokens) -> int | None:
    """The first greedy token that its own row does not give. Only our engine promises the lowest id on a tie."""
    if not logits.size:
        return None
    chosen = logits[np.arange(len(tokens)), list(tokens)]
    return first(logits.argmax(1) != tokens if run.trace else ~(chosen >= logits.max(1)))


def _walk(run: JudgedRun, story: RequestStory, event: Decoded) -> Finding | None:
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
    if story.plain_greedy and (at := _first_not_best(run, event.logits, tokens)) is not None:
        best, claim = tuple(event.logits.argmax(1).tolist()), "a committed token is not the best of its own logits"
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
    if fault := _walk(run, story, event):
        yield fault
    elif not kept or kept != event.tokens[: len(kept)]:
        finding = found(Phase.STOP, "the output is not what the step committed")
        yield replace(finding, expected=f"tokens {event.tokens}", actual=f"tokens {kept}")
    expected = logits[event.root :][: len(kept) if event.logits.size else 0]
    # After a wrong walk, only the root's row still follows the same tokens as the oracle's.
    expected = expected[:1] if fault else expected
    if len(expected) and (wrong := difference(expected, event.logits[: len(expected)], run.tolerance.logprob)):
        yield replace(found(Phase.VERIFY, "a verified node's logits are not the oracle's", wrong[0]), **wrong[1])


def _progress(run: JudgedRun, story: RequestStory, admission: Admission) -> Iterator[Finding]:
    root = story.prefill_end(admission.admitted.known)
    if admission.prefills and not run.trace:
        root = admission.prefills[-1].end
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
            yield from _progress(run, story, admission)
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
            if last and _first_not_best(run, last[0].logits[None], story.output.tokens[:1]) is not None:
                row, token = last[0].logits, story.output.tokens[0]
                best = row.argmax()
                values = {
                    "expected": f"token {best}",
                    "actual": f"token {token}",
                    "margin": float(row[best] - row[token]),
                }
                yield story.finding_at(Phase.PREFILL, "the first token is not the best of its own logits", 0, **values)


def acceptance_is_reported(run: JudgedRun) -> Iterator[Finding]:
    """The counts in an output are those of its steps."""
    for story in run.stories.values() if run.settings.drafter else ():
        events = [event for event in story.decodes if is_tree(event.tree) and max(event.path) < len(event.tree.tokens)]
        per_step = tuple(len(event.tokens) - 1 for event in story.decodes)
        expected = sum(per_step), sum(len(event.tree.tokens) - 1 for event in story.decodes), per_step
        said = story.output.acceptance
        actual = said and (said.accepted, said.drafted, said.per_step)
        if actual != expected:
            claim = "the reported acceptance is not that of the steps"
            yield story.finding(Phase.ACCOUNTING, claim, expected=str(expected), actual=str(actual))
        for event in events:
            count_later_branches(run, event, event.tree)
