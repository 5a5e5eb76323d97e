"""Counting accepted drafts with the oracle."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from specparity.engine.requests import Request
from specparity.engine.settings import TreeShape
from specparity.harness.acceptance.comparing import Comparison, compare
from specparity.harness.acceptance.continuations import Continuation
from specparity.harness.oracle import DraftOracle, Oracle, accepted_per_step


@dataclass(frozen=True)
class Counted:
    continuation: Continuation
    accepted: dict[TreeShape, tuple[int, ...]]
    regrets: tuple[float, ...]
    """Of the output tokens that are not the oracle's greedy choice."""
    comparison: Comparison | None


def count(
    oracle: Oracle,
    drafter: DraftOracle,
    shapes: tuple[TreeShape, ...],
    continuations: Iterable[Continuation],
    noise: float,
) -> Iterator[Counted]:
    """The tokens may come from anywhere: the oracle verifies them. Reported counts are held to the first shape."""
    for one in continuations:
        # First, because a large target's pass does not stay in the memo beside the drafter's.
        short = tuple(filter(None, regrets(oracle, one)[: len(one.output)]))
        accepted = {
            shape: accepted_per_step(drafter, one.prompt, one.following, None, shape, len(one.output))
            for shape in shapes
        }
        yield Counted(one, accepted, short, compare(drafter, shapes[0], one, noise))


def regrets(oracle: Oracle, one: Continuation) -> list[float]:
    """For each token after the prompt, how far its logprob falls short of the best, at least."""
    scores = oracle.score(Request("verify", one.prompt, len(one.following)), one.following, None)
    own = np.where(scores.ids == np.array(one.following)[:, None], scores.logprobs, scores.logprobs[:, -1:])
    return list((scores.logprobs[:, 0] - own.max(axis=1)).tolist())
