"""Sampled tokens follow the scorer's distribution. Each test errs with a chance of at most `TEST_ALPHA`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.numbers import at_ranks, token_ranks
from specparity.harness.core.tolerance import TEST_ALPHA
from specparity.harness.core.verdicts import Failure, Finding, NotExercised, Phase, Unsupported

if TYPE_CHECKING:
    from specparity.engine.trace import Array

_POSITIONS_ALONE = 4
_TYPICAL_SHARE_OF_WORST = 0.05
"""Of the error allowed in a logprob, the share by which noise may shift a probability on average."""


def deviation_limit(samples: int) -> float:
    """How far chance moves a mean or an empirical distribution function (Hoeffding, DKW; see docs/methods.md)."""
    return math.sqrt(math.log(2 / TEST_ALPHA) / (2 * samples))


def _quantiles(run: JudgedRun, story: RequestStory, generator: np.random.Generator) -> Array:
    """Where each token lies in its own distribution, likeliest first. For a correct engine these are uniform."""
    shares, places = run.shares(story), token_ranks(run.scores(story), story.output.tokens)
    quantiles: Array = at_ranks(shares.cumsum(1), places, 1.0) - generator.random(len(places)) * at_ranks(
        shares, places, 0.0
    )
    return quantiles


def _distance_from_uniform(values: Array) -> float:
    steps = np.arange(len(values) + 1) / len(values)
    return float(max((steps[1:] - np.sort(values)).max(), (np.sort(values) - steps[:-1]).max()))


def _acceptance_surprises(run: JudgedRun, story: RequestStory) -> Iterator[tuple[int, float]]:
    """For each token, its depth, and whether it was one of the drafts there minus the chance of that."""
    ids, shares = run.scores(story).ids, run.shares(story)
    for event in story.decodes:
        first = event.root + 1 - len(story.request.prompt)
        for depth, node in enumerate(event.path[: len(shares) - first]):
            drafts = [token for token, up in zip(event.tree.tokens, event.tree.parents, strict=True) if up == node]
            chance = shares[first + depth][np.isin(ids[first + depth], drafts)].sum()
            if drafts:
                yield depth, (event.tokens[depth] in drafts) - chance


def _statistics(run: JudgedRun, stories: list[RequestStory]) -> Iterator[tuple[str, int, float]]:
    generator = np.random.default_rng(0)
    quantiles = [_quantiles(run, story, generator) for story in stories]
    groups = {"all tokens": np.concatenate(quantiles)}
    for index in range(_POSITIONS_ALONE):
        groups[f"output token {index}"] = np.array([row[index] for row in quantiles if len(row) > index])
    for name, values in groups.items():
        if len(values):
            yield name, len(values), _distance_from_uniform(values)
    surprises = [pair for story in stories for pair in _acceptance_surprises(run, story)]
    for name, deep in (("the acceptance of first drafts", False), ("the acceptance of later drafts", True)):
        if chosen := [surprise for depth, surprise in surprises if (depth > 0) == deep]:
            yield name, len(chosen), abs(sum(chosen)) / len(chosen)


def assert_follows_distribution(run: JudgedRun) -> None:
    """A statistical test that the run's sampled tokens follow the target. It takes about 1,000 tokens to be sharp."""
    stories = [story for story in run.stories.values() if not story.request.sampling.greedy and story.output.tokens]
    if not stories:
        raise NotExercised("no request sampled a token, so there is no distribution to judge")
    known = list(filter(run.knows_top_p, stories))
    noise = _TYPICAL_SHARE_OF_WORST * run.tolerance.logprob
    for name, samples, deviation in _statistics(run, known) if known else ():
        if deviation > (limit := deviation_limit(samples) + noise):
            expected, actual = f"a deviation below {limit:.3f} in {name} ({samples} samples)", f"{deviation:.3f}"
            claim, reproduce = "samples do not follow the target's distribution", known[0].output.reproduce
            raise Failure(Finding(Phase.ACCEPT, claim, expected=expected, actual=actual, reproduce=reproduce))
    if len(known) < len(stories):
        raise Unsupported("its top-p comes before top-k, and the reference lists too few tokens to say where it cuts")
