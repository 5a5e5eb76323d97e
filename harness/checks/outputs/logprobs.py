"""There is a logprob for each token, and each is the scorer's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from specparity.engine.requests import Request
from specparity.engine.scenario import Abort
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.numbers import at_ranks, difference, token_ranks
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.protocol import Scores
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array

_UNDERFLOW = np.log(np.finfo(np.float32).tiny)


def _miscounted(story: RequestStory, what: str, expected: int, actual: int) -> Finding:
    claim, last = f"the number of {what} is wrong", len(story.output.tokens) - 1
    return story.finding_at(Phase.STOP, claim, last, expected=str(expected), actual=str(actual))


def _abandoned(run: JudgedRun, story: RequestStory) -> bool:
    """A server's stream that is to be aborted is not read for logprobs, even if it ends before that."""
    return not run.trace and Abort(story.request.id) in run.played.scenario.events


def _phase(index: int) -> Phase:
    return Phase.COMPACT if index else Phase.PREFILL


def _returned(run: JudgedRun, story: RequestStory) -> Scores:
    """The story's scores, whose `raw` holds the logprobs that this engine's convention calls for."""
    scores = run.scores(story)
    if scores.returned is not None:
        return replace(scores, raw=scores.returned)
    sampling = story.request.sampling
    rows = scores.logprobs if run.info.logprobs_after_penalties and sampling.penalized else scores.raw
    if (temperature := _temperature(run, story)) != 1:
        # Only a whole row can be normalized again. And an engine may take a top-k of 1 for greedy, or not.
        known = rows.shape[1] == run.info.vocab_size and sampling.top_k != 1
        rows = rows / temperature
        rows = rows - np.logaddexp.reduce(rows, axis=1, keepdims=True) if known else np.full_like(rows, np.nan)
    return replace(scores, raw=rows)


def _temperature(run: JudgedRun, story: RequestStory) -> float:
    """What the engine divides the logits by before it takes their logprobs."""
    sampling = story.request.sampling
    return sampling.temperature if run.info.logprobs_after_temperature and not sampling.greedy else 1.0


def _difference(
    run: JudgedRun, story: RequestStory, expected: Array, actual: Array
) -> tuple[int, dict[str, Any]] | None:
    """A temperature divides the error too, and a low one makes probabilities underflow."""
    if (temperature := _temperature(run, story)) != 1:
        expected, actual = np.maximum(expected, _UNDERFLOW), np.maximum(actual, _UNDERFLOW)
    return difference(expected, actual, run.tolerance.logprob / temperature)


def logprobs_match(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values():
        output = story.output
        dropped = output.logprobs is None and _abandoned(run, story)
        if story.request.logprobs is None or not output.tokens or dropped:
            continue
        if output.logprobs is None or len(output.logprobs) != len(output.tokens):
            yield _miscounted(story, "logprobs", len(output.tokens), len(output.logprobs or ()))
            continue
        scores = _returned(run, story)
        expected = at_ranks(scores.raw, token_ranks(scores, output.tokens), np.nan)
        known = ~np.isnan(expected) & np.array([value is not None for value in output.logprobs])
        run.evidence[Evidence.LOGPROBS] += int(known.sum())
        actual = np.array(output.logprobs, dtype=float)
        if wrong := _difference(run, story, np.where(known, expected, 0), np.where(known, actual, 0)):
            yield story.finding_at(_phase(wrong[0]), "a logprob is not the reference's", wrong[0], **wrong[1])
        elif output.top_logprobs is not None:
            yield from _top_logprobs_match(run, story)


def _top_logprobs_match(run: JudgedRun, story: RequestStory) -> Iterator[Finding]:
    """Each value is right for its token and for its rank, which leaves the order of near ties open."""
    scores, rows, wanted = _returned(run, story), story.output.top_logprobs or (), story.request.logprobs or 0
    if len(rows) != len(scores.ids):
        yield _miscounted(story, "top logprobs", len(scores.ids), len(rows))
        return
    for index, (row, ids, raw) in enumerate(zip(rows, scores.ids, scores.raw, strict=True)):
        if not row and (story.output.logprobs or (None,) * len(rows))[index] is None:
            continue
        if len({token for token, _ in row}) != wanted:
            yield _miscounted(story, "top logprobs", wanted, len(row))
            return
        if not np.isfinite(raw).any():
            continue
        listed = dict(zip(ids[~np.isnan(raw)], raw[~np.isnan(raw)], strict=True))
        of_tokens = [listed.get(token, value) for token, value in row]
        expected, actual = np.array([of_tokens, -np.sort(-raw)[:wanted]]), np.array([value for _, value in row])
        if wrong := _difference(run, story, expected, np.stack([actual, actual])):
            yield story.finding_at(_phase(index), "the top logprobs are not the reference's", index, **wrong[1])
            return


def prompt_logprobs_match(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values():
        prompt, actual = story.request.prompt, story.output.prompt_logprobs
        unread = story.output.prompt_logprobs is None and _abandoned(run, story)
        if not story.request.prompt_logprobs or story.output.finish_reason == "abort" or unread:
            continue
        if actual is None or len(actual) != len(prompt) - 1:
            yield _miscounted(story, "prompt logprobs", len(prompt) - 1, len(actual or ()))
        elif actual:
            as_output = Request(story.request.id, prompt[:1], len(actual), story.request.adapter)
            routing = run.forced(story.admissions[-1]) if story.admissions else None
            if run.oracle and routing:
                scores = run.oracle.score(as_output, prompt[1:], story.adapter, routing[: len(actual)])
            else:
                scores = run.scorer.score(as_output, prompt[1:], story.adapter)
            places = token_ranks(scores, prompt[1:])
            run.evidence[Evidence.PROMPT_LOGPROBS] += int((places >= 0).sum())
            expected = at_ranks(scores.raw, places, np.array(actual))
            if wrong := difference(expected, np.array(actual), run.tolerance.logprob):
                step = story.step_of(len(prompt))
                claim = "a prompt logprob is not the reference's"
                yield story.finding(Phase.PREFILL, claim, step, position=wrong[0] + 1, **wrong[1])
