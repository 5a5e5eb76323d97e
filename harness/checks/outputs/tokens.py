"""Every output token is one that the scorer allows after the tokens before it, even if those were wrong."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from specparity.engine.requests import prefix_keys
from specparity.harness.checks.judged_run import GreedyChoice, JudgedRun, RequestStory
from specparity.harness.checks.model.drafts import drawing, is_tree
from specparity.harness.checks.numbers import at_ranks, first, token_ranks
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.protocol import Scores
from specparity.harness.core.tolerance import TEST_ALPHA, Tolerance
from specparity.harness.core.verdicts import Finding, Phase

if TYPE_CHECKING:
    from specparity.engine.trace import Array

WRONG_TOKEN = "a greedy token is not the reference's"
RIVALS = 8
"""How many of the likeliest tokens at a position count as possible winners under noise."""


def regrets(scores: Scores, story: RequestStory) -> Array:
    """For each token, the best logprob minus its own. For a token that is not listed, the least that this can be."""
    last_listed = scores.logprobs[np.arange(len(scores.ids)), (scores.ids >= 0).sum(1) - 1]
    lost: Array = scores.logprobs[:, 0] - at_ranks(
        scores.logprobs, token_ranks(scores, story.output.tokens), last_listed
    )
    return lost


def _tree_behind(run: JudgedRun, story: RequestStory, index: int) -> str | None:
    step = story.step_of(len(story.request.prompt) + index)
    events = (event for event in story.decodes if event.step == step and is_tree(event.tree))
    return next((drawing(run, story, event, event.tree) for event in events), None)


def _place_in_its_step(story: RequestStory, index: int) -> str:
    """Whether a token was a draft or a bonus token, if the engine's counts by step account for the whole output."""
    counts = story.output.acceptance.per_step if story.output.acceptance else None
    offset = index - (not story.first_step_drafts)
    if not counts or offset < 0 or sum(counts) + len(counts) + index - offset < len(story.output.tokens):
        return ""
    for step, accepted in enumerate(counts, 1):
        if offset <= accepted:
            what = "the bonus token after" if offset == accepted else f"draft {offset + 1} of"
            return f", {what} the {accepted} accepted drafts of the request's step {step}"
        offset -= accepted + 1
    return ""


def _wrong_token(run: JudgedRun, story: RequestStory, index: int, claim: str, margin: float) -> Finding:
    tokens, best = story.output.tokens, int(run.scores(story).ids[index, 0])
    return story.finding_at(
        Phase.ACCEPT if index else Phase.PREFILL,
        claim,
        index,
        expected=f"token {best}",
        actual=f"token {tokens[index]}{'' if story.admissions else _place_in_its_step(story, index)}",
        margin=margin,
        expected_tokens=(*tokens[:index], best),
        actual_tokens=tokens[: index + 1],
        drawing=_tree_behind(run, story, index),
    )


def constraints_hold(run: JudgedRun) -> Iterator[Finding]:
    for story in run.stories.values():
        if constraint := story.request.constraint:
            state: int | None = 0
            for index, token in enumerate(story.output.tokens):
                if (state := dict(constraint.edges[state or 0]).get(token)) is None:
                    claim, tree = "a forbidden token was committed", _tree_behind(run, story, index)
                    yield story.finding_at(Phase.ACCEPT, claim, index, actual=f"token {token}", drawing=tree)
                    break


def greedy_tokens_are_best(run: JudgedRun) -> Iterator[Finding]:
    tolerance = run.tolerance
    for story in run.stories.values():
        if not story.request.sampling.greedy or not story.output.tokens:
            continue
        scores = run.scores(story)
        lost, differs = regrets(scores, story), scores.ids[:, 0] != story.output.tokens
        unlisted = token_ranks(scores, story.output.tokens) < 0
        if (index := first(differs if tolerance.exact else unlisted | (lost > tolerance.regret))) is not None:
            yield _wrong_token(run, story, index, WRONG_TOKEN, float(lost[index]))
            continue
        run.within_noise |= bool(differs.any())
        _count_rules_at_work(run, story, scores)
        if tolerance.scale:
            _note_choices(run, story, scores, lost)
    if finding := too_much_regret(run.choices.values(), tolerance):
        yield finding


def _note_choices(run: JudgedRun, story: RequestStory, scores: Scores, lost: Array) -> None:
    """Keeps each choice for the summed regret. Requests with the same prefix share their noise, so it counts once."""
    keys = prefix_keys(story.request.prompt, story.output.tokens)
    for before, row, regret in zip(keys, scores.logprobs, lost, strict=True):
        choice = GreedyChoice(float(regret), tuple(row[0] - row[:RIVALS]), story.output.reproduce)
        run.choices[story.adapter, before] = choice


def _count_rules_at_work(run: JudgedRun, story: RequestStory, scores: Scores) -> None:
    changed = int((np.nanargmax(scores.raw, axis=1) > 0).sum())
    if story.request.constraint:
        run.evidence[Evidence.CONSTRAINT_CHANGED_TOKEN] += changed
    elif story.request.sampling.penalized:
        run.evidence[Evidence.PENALTY_CHANGED_TOKEN] += changed
    elif story.request.options:
        run.evidence[Evidence.OPTION_CHANGED_TOKEN] += changed


def sampled_tokens_are_possible(run: JudgedRun) -> Iterator[Finding]:
    """Each sampled token lies within top-k and top-p, or under noise just beyond their cut."""
    slack = 2 * run.tolerance.logprob
    for story in run.stories.values():
        sampling = story.request.sampling
        if sampling.greedy or not story.output.tokens:
            continue
        scores = run.scores(story)
        widest = min(1.0, sampling.top_p * math.exp(min(slack / sampling.temperature, 50)))
        kept = (run.shares(story, widest) > 0).sum(1)
        lowest = scores.logprobs[np.arange(len(kept)), kept - 1]
        short = regrets(scores, story) - (scores.logprobs[:, 0] - lowest)
        run.evidence[Evidence.SAMPLED] += len(short)
        if (index := first(short > slack)) is not None:
            yield _wrong_token(run, story, index, "a sampled token has no probability", float(short[index]))


def samples_are_independent(run: JudgedRun) -> Iterator[Finding]:
    """Two requests that share no seed give the same output only by chance."""
    alike: dict[object, list[RequestStory]] = {}
    for story in run.stories.values():
        if not story.request.sampling.greedy and not story.request.sampling.draws and story.output.tokens:
            alike.setdefault((story.tokens, story.adapter, replace(story.request.sampling, seed=None)), []).append(
                story
            )
    for stories in alike.values():
        for one, other in combinations(stories, 2):
            seed = one.request.sampling.seed
            if (seed is not None and seed == other.request.sampling.seed) or not run.knows_top_p(one):
                continue
            ranks = token_ranks(run.scores(one), one.output.tokens)
            chance = float(at_ranks(run.shares(one), ranks, 1.0).clip(min=1e-3).prod())
            if chance * len(run.stories) ** 2 < TEST_ALPHA:
                actual = f"the output of request {one.request.id} again, whose chance is {chance:.1g}"
                yield other.finding_at(Phase.ACCEPT, "two requests drew the same random numbers", 0, actual=actual)
                return


def too_much_regret(choices: Collection[GreedyChoice], tolerance: Tolerance) -> Finding | None:
    """A finding if the summed regret exceeds noise. Positions must be distinct, since repeated work repeats noise."""
    if not choices:
        return None
    total = sum(choice.regret for choice in choices)
    margins = np.array([(*choice.margins, *[np.inf] * (RIVALS - len(choice.margins))) for choice in choices])
    if total <= (limit := tolerance.summed_regret_limit(margins)):
        return None
    claim = "greedy tokens miss the reference's more often than noise explains"
    expected = f"a summed regret below {limit:.3g} over {len(choices)} tokens"
    worst = max(choices, key=lambda choice: choice.regret)
    return Finding(Phase.ACCEPT, claim, expected=expected, actual=f"{total:.3g}", reproduce=worst.reproduce)
