"""Comparing an engine's accepted drafts with the oracle's: by step if it reports that, else by histogram or total."""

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
    """The target's next tokens after the output. Engines do not clip their last step, so its count needs them."""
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
    """The `Proposal.margin` of the step's tree. None if no scores decided it, as in n-gram lookup."""


@dataclass(frozen=True)
class Step:
    """What a correct engine accepts at one root."""

    index: int
    """The root's place in the output."""
    expected: int
    exact: range
    """The correct counts without rounding. There are several where the step runs past the known tokens."""
    noisy: range
    """The correct counts if rounding may decide near-ties between drafts either way."""
    margin: float


@dataclass(frozen=True)
class Comparison:
    walk: tuple[Step, ...]
    """The steps that the engine took, or the oracle's where it reports only sums."""
    firm_steps: int
    """The number of steps at which one draft more or fewer would be caught, because no near-tie could excuse it."""
    accepted: range
    """The totals that a correct engine can report. There are several where its last step runs past the tokens."""
    differences: tuple[Difference, ...]

    @property
    def steps(self) -> int:
        return len(self.walk)


@dataclass(frozen=True)
class _Figure:
    """A number that an engine reports, such as a histogram's bin. Each step adds `worth(its accepted drafts)`."""

    name: str
    reported: int
    worth: Callable[[int], int]


def compare(
    drafter: DraftOracle, shape: TreeShape, one: Continuation, noise: float, measured: bool = False
) -> Comparison | None:
    """Compares one request's counts, if it has any. The difference of two draft scores may be off by `noise`.

    If the noise was `measured`, a near-tie excuses only the counts that it can cause. Otherwise it excuses any.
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
    for root, counts in zip(tied, drafter.accept_ranges(one.tokens, one.adapter, tied, shape, noise), strict=True):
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
    """Each step taken, with its count. Follows the `reported` counts, so that one difference shifts no later root."""
    root, counts = 0, iter(reported)
    while root < len(steps):
        yield steps[root], (count := next(counts, steps[root].expected))
        root += count + 1


def _aligned(allowed: Sequence[range], reported: Sequence[int], uncounted: int) -> list[int] | None:
    """Finds a root for each reported count that `allowed` permits, skipping up to `uncounted` tokens in all."""
    walks: dict[int, list[int]] = {0: []}
    """The roots chosen so far, keyed by the next step's root."""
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
    """Compares totals or a histogram. A difference is excused only if some outcome of the near-ties gives them all."""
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
    """A test of whether any run of steps gives certain figures, if a step at a root accepts one of its `counts`."""
    end = len(counts)
    skips: defaultdict[int, dict[tuple[int, ...], int]] = defaultdict(dict, {0: {(0,) * len(figures): 0}})
    """By root: the figures with which a run can arrive there, each with the fewest `uncounted` tokens it needs."""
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
    """The range of one figure over all runs of steps, if a step at a root accepts one of its `counts`."""
    least: Counter[int] = Counter()
    most: Counter[int] = Counter()
    for root in reversed(range(len(counts))):
        moves = [(root + count + 1, worth(count)) for count in counts[root]] + ([(root + 1, 0)] if skipping else [])
        least[root] = min(gain + least[there] for there, gain in moves)
        most[root] = max(gain + most[there] for there, gain in moves)
    return range(least[0], most[0] + 1)
