"""Counting accepted drafts with the oracle, and comparing an engine's own counts with them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from specparity.engine.requests import Request
from specparity.engine.settings import TreeShape
from specparity.harness.acceptance.continuations import Continuation
from specparity.harness.oracle import DraftOracle, Oracle, accepted_path, accepted_per_step


@dataclass(frozen=True)
class Difference:
    """A step at which an engine reported another count than the oracle's at the same root."""

    request: int
    step: int
    reported: int
    expected: int
    margin: float | None
    """The closest decision in the oracle's tree. None if no scores decided it."""

    def near_tie(self, noise: float) -> bool:
        return self.margin is not None and self.margin <= noise


@dataclass(frozen=True)
class Counted:
    continuation: Continuation
    accepted: dict[TreeShape, tuple[int, ...]]
    regrets: tuple[float, ...]
    """For each output token that is not the oracle's greedy choice, how far its logprob falls short, at least."""
    differences: tuple[Difference, ...]


def count(
    oracle: Oracle, drafter: DraftOracle, shapes: tuple[TreeShape, ...], continuations: Iterable[Continuation]
) -> Iterator[Counted]:
    """The tokens may come from anywhere: the oracle verifies them. Reported counts are held to the first shape."""
    for number, one in enumerate(continuations):
        accepted = {
            shape: accepted_per_step(drafter, one.prompt, one.following, None, shape, len(one.output))
            for shape in shapes
        }
        yield Counted(one, accepted, _regrets(oracle, one), tuple(_differences(drafter, shapes[0], number, one)))


def _regrets(oracle: Oracle, one: Continuation) -> tuple[float, ...]:
    scores = oracle.score(Request("verify", one.prompt, len(one.following)), one.following, None)
    ids, logprobs = scores.ids[: len(one.output)], scores.logprobs[: len(one.output)]
    own = np.where(ids == np.array(one.output)[:, None], logprobs, logprobs[:, -1:]).max(axis=1)
    return tuple((logprobs[:, 0] - own)[ids[:, 0] != one.output].tolist())


def _differences(drafter: DraftOracle, shape: TreeShape, request: int, one: Continuation) -> Iterator[Difference]:
    """Each step is judged at the engine's own root, so one difference does not cause the next."""
    emitted = 1
    for step, reported in enumerate(one.reported or ()):
        (proposal,) = drafter.trees(one.tokens, None, (len(one.prompt) + emitted - 1,), shape)
        known = one.following[emitted:]
        expected = len(accepted_path(proposal.tree, known))
        if expected != min(reported, len(known)) or reported > shape.num_steps:
            decided = np.isfinite(proposal.margin) and reported <= shape.num_steps
            yield Difference(request, step, reported, expected, proposal.margin if decided else None)
        emitted += reported + 1
