"""Holding an engine's own counts to the oracle's, in the finest figure that the engine gives."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from specparity.engine.requests import Acceptance, Tokens
from specparity.engine.settings import TreeShape
from specparity.harness.acceptance.continuations import Continuation
from specparity.harness.oracle import DraftOracle, Proposal, accepted_path


@dataclass(frozen=True)
class Difference:
    figure: str
    reported: int
    expected: int
    near_tie: bool
    step: int | None = None
    """An index into the counts by step."""
    margin: float | None = None
    """The closest decision in the step's tree. None if no scores decided it."""


@dataclass(frozen=True)
class Comparison:
    steps: int
    firm_steps: int
    """Those whose tree holds no near-tie."""
    accepted: range
    """The totals that a correct engine can report. There are several where its last step runs past the tokens."""
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class _Step:
    """What a correct engine accepts at one root."""

    expected: int
    exact: range
    noisy: range
    margin: float


@dataclass(frozen=True)
class _Figure:
    """A sum over a request's steps, to which each adds `worth(its accepted drafts)`."""

    name: str
    reported: int
    worth: Callable[[int], int]


def compare(drafter: DraftOracle, shape: TreeShape, one: Continuation, noise: float) -> Comparison | None:
    if one.reported is None:
        return None
    roots = tuple(range(len(one.prompt), len(one.prompt) + len(one.output) - 1))
    steps = [
        _step(proposal, one.following[emitted:], shape, noise)
        for emitted, proposal in enumerate(drafter.trees(one.tokens, None, roots, shape), 1)
    ]
    walk = list(_walk(steps, one.reported.per_step))
    if one.reported.per_step is None:
        differences = _in_sums(steps, walk, _figures(one.reported, shape))
    else:
        differences = _in_steps(walk, one.reported.per_step)
    accepted = _reach([step.exact for step in steps], int)
    return Comparison(len(walk), sum(step.margin > noise for step in walk), accepted, tuple(differences))


def _step(proposal: Proposal, known: Tokens, shape: TreeShape, noise: float) -> _Step:
    path = accepted_path(proposal.tree, known)
    least = most = len(path)
    if len(path) == len(known):
        # The tokens end here. An engine may have drafted no further than it needed, or accepted unseen tokens.
        least, most = least - 1, max(len(other) for other in proposal.tree.paths if other[: len(path)] == path)
    exact = range(least, most + 1)
    return _Step(len(path), exact, exact if proposal.margin > noise else range(shape.num_steps + 1), proposal.margin)


def _walk(steps: Sequence[_Step], reported: Sequence[int] | None) -> Iterator[_Step]:
    """Along the engine's own roots where they are known, so that one difference does not cause the next."""
    root, counts = 0, iter(reported or ())
    while root < len(steps):
        yield steps[root]
        root += next(counts, steps[root].expected) + 1


def _in_steps(walk: Sequence[_Step], reported: Sequence[int]) -> Iterator[Difference]:
    for number, (step, count) in enumerate(zip(walk, reported, strict=True)):
        if count not in step.exact:
            margin = step.margin if math.isfinite(step.margin) else None
            yield Difference("accepted drafts", count, step.expected, count in step.noisy, number, margin)


def _figures(reported: Acceptance, shape: TreeShape) -> Iterator[_Figure]:
    yield _Figure("accepted drafts", reported.accepted, int)
    if reported.histogram is not None:
        bins = Counter(dict(enumerate(reported.histogram)))
        yield _Figure("steps", bins.total(), lambda count: 1)
        for drafts in sorted({*range(shape.num_steps + 1), *+bins}):
            yield _Figure(f"steps that accepted {drafts}", bins[drafts], drafts.__eq__)


def _in_sums(steps: Sequence[_Step], walk: Sequence[_Step], figures: Iterator[_Figure]) -> Iterator[Difference]:
    """A near-tie excuses only what another count at that step, and the roots that follow from it, can add up to."""
    exact, noisy = [step.exact for step in steps], [step.noisy for step in steps]
    for figure in figures:
        if figure.reported not in _reach(exact, figure.worth):
            expected = sum(figure.worth(step.expected) for step in walk)
            yield Difference(figure.name, figure.reported, expected, figure.reported in _reach(noisy, figure.worth))


def _reach(counts: Sequence[range], worth: Callable[[int], int]) -> range:
    """From the least to the greatest sum over any walk that takes one of its `counts` at each root."""
    least: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for root in reversed(range(len(counts))):
        least[root] = min(worth(count) + least[root + count + 1] for count in counts[root])
        most[root] = max(worth(count) + most[root + count + 1] for count in counts[root])
    return range(least[0], most[0] + 1)
