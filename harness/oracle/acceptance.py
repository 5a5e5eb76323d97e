"""Holding an engine's accepted counts to the oracle's, in the finest figure that the engine gives."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import add

from specparity.engine.errors import insist
from specparity.engine.requests import Acceptance, Tokens
from specparity.engine.settings import TreeShape
from specparity.harness.oracle import DraftOracle, Proposal, accepted_path

SCHEMA = 1


@dataclass(frozen=True)
class Continuation:
    prompt: Tokens
    output: Tokens
    lookahead: Tokens = ()
    """What the target would say next. Engines do not clip their last step, so its count depends on this."""
    reported: Acceptance | None = None
    """An engine's own counts."""
    place: str = ""
    origin: str = ""
    """What generated the tokens."""
    adapter: str | None = None
    uncounted: int = 0
    """How many output tokens after the first may have come from no counted step, as after a preemption."""

    def __post_init__(self) -> None:
        if self.reported and (steps := self.reported.per_step) is not None:
            emitted, length = 1 + sum(steps) + len(steps), len(self.output)
            insist(
                emitted + self.uncounted >= length
                and (not steps or (min(steps) >= 0 and emitted - steps[-1] - 1 < length)),
                f"{self.place}: the accepted drafts of its steps make {emitted} tokens, but its output has {length}; "
                "count neither the prefill as a step nor the bonus tokens as accepted",
            )

    @property
    def following(self) -> Tokens:
        return self.output + self.lookahead

    @property
    def tokens(self) -> Tokens:
        return self.prompt + self.following

    def as_line(self) -> str:
        ids = {"input_ids": self.prompt, "output_ids": self.output, "lookahead_ids": self.lookahead}
        return json.dumps({"schema": SCHEMA, **ids}) + "\n"


MOST_SUMS = 5000
"""Beyond this many possible histograms, each bin is bounded on its own."""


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
class Step:
    """What a correct engine accepts at one root."""

    index: int
    """The root's place in the output."""
    expected: int
    exact: range
    """There are several counts where the step runs past the known tokens."""
    noisy: range
    """The counts that near-ties can give."""
    margin: float


@dataclass(frozen=True)
class Comparison:
    walk: tuple[Step, ...]
    """The steps that the engine took, or the oracle's where it reports only sums."""
    firm_steps: int
    """Those at which one draft more or fewer would show, because no near-tie excuses it."""
    accepted: range
    """The totals that a correct engine can report. There are several where its last step runs past the tokens."""
    differences: tuple[Difference, ...]

    @property
    def steps(self) -> int:
        return len(self.walk)


@dataclass(frozen=True)
class _Figure:
    """A sum over a request's steps, to which each adds `worth(its accepted drafts)`."""

    name: str
    reported: int
    worth: Callable[[int], int]


def compare(
    drafter: DraftOracle, shape: TreeShape, one: Continuation, noise: float, measured: bool = False
) -> Comparison | None:
    """`noise` is the largest error in the difference between two of the drafter's scores.

    Where that was `measured`, a near-tie excuses only the counts that it can cause. Otherwise it excuses any.
    """
    if (reported := one.reported) is None:
        return None
    steps = _steps(drafter, shape, one, noise, measured)
    if reported.per_step is None:
        found = _in_sums(steps, reported, shape, 0)
        return _in_sums(steps, reported, shape, one.uncounted) if found.differences and one.uncounted else found
    for allowed in ([step.exact for step in steps], [step.noisy for step in steps]) if one.uncounted else ():
        if (roots := _aligned(allowed, reported.per_step, one.uncounted)) is not None:
            walk = [(steps[root], count) for root, count in zip(roots, reported.per_step, strict=True)]
            return _in_steps(steps, walk, skipping=True)
    return _in_steps(steps, list(_walk(steps, reported.per_step)), skipping=False)


def _steps(drafter: DraftOracle, shape: TreeShape, one: Continuation, noise: float, measured: bool) -> list[Step]:
    start = len(one.prompt)
    roots = tuple(range(start, start + len(one.output) - 1))
    proposals = drafter.trees(one.tokens, one.adapter, roots, shape)
    steps = [_step(index, proposal, one.following[index + 1 :]) for index, proposal in enumerate(proposals)]
    if not measured:
        return [step if step.margin > noise else replace(step, noisy=range(shape.num_steps + 1)) for step in steps]
    tied = tuple(root for root, step in zip(roots, steps, strict=True) if step.margin <= noise)
    for root, counts in zip(tied, drafter.brackets(one.tokens, one.adapter, tied, shape, noise), strict=True):
        step, known = steps[root - start], len(one.tokens) - root - 1
        most = shape.num_steps if counts[-1] == known else counts[-1]
        steps[root - start] = replace(step, noisy=range(min(counts[0], known - 1), most + 1))
    return steps


def _step(index: int, proposal: Proposal, known: Tokens) -> Step:
    path = accepted_path(proposal.tree, known)
    least = most = len(path)
    if len(path) == len(known):
        # The tokens end here. An engine may have drafted no further than it needed, or accepted unseen tokens.
        least, most = least - 1, max(len(other) for other in proposal.tree.paths if other[: len(path)] == path)
    return Step(index, len(path), range(least, most + 1), range(least, most + 1), proposal.margin)


def _walk(steps: Sequence[Step], reported: Sequence[int] = ()) -> Iterator[tuple[Step, int]]:
    """Each step with its count: along the reported ones as far as they go, so that one difference causes no next."""
    root, counts = 0, iter(reported)
    while root < len(steps):
        yield steps[root], (count := next(counts, steps[root].expected))
        root += count + 1


def _aligned(allowed: Sequence[range], reported: Sequence[int], uncounted: int) -> list[int] | None:
    """Roots at which the reported counts are `allowed`, if up to `uncounted` tokens came between the steps."""
    walks: dict[int, list[int]] = {0: []}
    """By the root that comes next."""
    latest = uncounted
    for count in reported:
        walks = {
            root + count + 1: [*roots, root]
            for start, roots in walks.items()
            for root in range(start, min(latest + 1, len(allowed)))
            if count in allowed[root]
        }
        latest += count + 1
    return walks[min(walks)] if walks and latest >= len(allowed) else None


def _in_steps(steps: Sequence[Step], walk: Sequence[tuple[Step, int]], skipping: bool) -> Comparison:
    differences = []
    for number, (step, count) in enumerate(walk):
        if count not in step.exact:
            margin = step.margin if math.isfinite(step.margin) else None
            differences.append(Difference("accepted drafts", count, step.expected, count in step.noisy, number, margin))
    firm, totals = sum(len(step.noisy) == 1 for step, _ in walk), _reach([step.exact for step in steps], int, skipping)
    return Comparison(tuple(step for step, _ in walk), firm, totals, tuple(differences))


def _figures(reported: Acceptance, shape: TreeShape) -> Iterator[_Figure]:
    yield _Figure("accepted drafts", reported.accepted, int)
    if (bins := reported.steps_by_count) is not None:
        yield _Figure("steps", bins.total(), lambda count: 1)
        for drafts in sorted({*range(shape.num_steps + 1), *bins}):
            yield _Figure(f"steps that accepted {drafts}", bins[drafts], drafts.__eq__)


def _in_sums(steps: Sequence[Step], reported: Acceptance, shape: TreeShape, uncounted: int) -> Comparison:
    """A near-tie excuses only what another count at that step, and the roots that follow from it, can add up to."""
    figures, walk = list(_figures(reported, shape)), list(_walk(steps))
    said, counts = tuple(figure.reported for figure in figures), [count for _, count in walk]
    exact, noisy = [step.exact for step in steps], [step.noisy for step in steps]
    is_exact = _possible_sums(exact, figures, uncounted)
    is_excused = is_exact if noisy == exact else _possible_sums(noisy, figures, uncounted)

    def sums(first: Sequence[int]) -> tuple[int, ...]:
        return tuple(sum(figure.worth(count) for _, count in _walk(steps, first)) for figure in figures)

    differences = [
        Difference(figure.name, figure.reported, expected, is_excused(said))
        for figure, expected in zip(figures, sums(()), strict=True)
        if figure.reported != expected and not is_exact(said)
    ]
    firm = sum(not is_excused(sums([*counts[:number], abs(count - 1)])) for number, count in enumerate(counts))
    totals = _reach(exact, int, skipping=bool(uncounted))
    return Comparison(tuple(step for step, _ in walk), firm, totals, tuple(differences))


def _possible_sums(
    counts: Sequence[range], figures: Sequence[_Figure], uncounted: int
) -> Callable[[tuple[int, ...]], bool]:
    """Whether some walk gives these figures. It takes one of `counts` at each root, and skips up to `uncounted`."""
    end = len(counts)
    skips: defaultdict[int, dict[tuple[int, ...], int]] = defaultdict(dict, {0: {(0,) * len(figures): 0}})
    """By root, the sums with which a walk arrives there, each with the fewest skips that it takes."""
    for root in range(end):
        if len(arrived := skips.pop(root, {})) > MOST_SUMS:
            bounds = [_reach(counts, figure.worth, bool(uncounted)) for figure in figures]
            return lambda sums: all(one in bound for one, bound in zip(sums, bounds, strict=True))
        moves = [(count + 1, [figure.worth(count) for figure in figures], 0) for count in counts[root]]
        for length, gains, cost in (*moves, (1, [0] * len(figures), 1)):
            there = skips[min(root + length, end)]
            for sums, used in arrived.items():
                if used + cost <= uncounted:
                    after = tuple(map(add, sums, gains))
                    there[after] = min(used + cost, there.get(after, uncounted))
    return skips[end].__contains__


def _reach(counts: Sequence[range], worth: Callable[[int], int], skipping: bool = False) -> range:
    """From the least to the greatest sum over any walk that takes one of its `counts` at each root."""
    least: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for root in reversed(range(len(counts))):
        moves = [(root + count + 1, worth(count)) for count in counts[root]] + ([(root + 1, 0)] if skipping else [])
        least[root] = min(gain + least[there] for there, gain in moves)
        most[root] = max(gain + most[there] for there, gain in moves)
    return range(least[0], most[0] + 1)
