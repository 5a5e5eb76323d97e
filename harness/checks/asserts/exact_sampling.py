"""The exact distribution of a token, found by scripting the two draws that decide it.

Whatever its rule, an unbiased verifier can only compare a draw with the mass of some tokens, or with that mass as a
share of what is left. Those values cut the square of draws into boxes, within each of which the token is fixed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, pairwise, permutations, product

from specparity.engine.requests import Request
from specparity.engine.scenario import Scenario
from specparity.harness.checks.asserts.same import token_logits
from specparity.harness.checks.judged_run import JudgedRun, RequestStory
from specparity.harness.checks.numbers import sampling_distribution
from specparity.harness.core.verdicts import Failure, Phase

VOCABULARY = 3
"""The request's `top_k`."""
_EXACT_INSET = 1e-7
Draws = tuple[float, float]


def _distribution(story: RequestStory, index: int) -> dict[int, float]:
    """The target's top tokens and their shares, from the engine's own logits, so that 16-bit runs are exact too."""
    logits = token_logits(story)[index].astype(float)
    ids = (-logits).argsort(kind="stable")[None]
    shares = sampling_distribution(logits[ids], ids, story.request.sampling)
    return dict(zip(ids[0, :VOCABULARY].tolist(), shares[0, :VOCABULARY].tolist(), strict=True))


def _intervals(cuts: set[float], inset: float) -> list[tuple[float, tuple[float, float]]]:
    """Each interval's length, and a point just inside either end."""
    inside = [(low, high, min(inset, (high - low) / 2)) for low, high in pairwise(sorted({0.0, *cuts, 1.0}))]
    return [(high - low, (low + step, high - step)) for low, high, step in inside if high - low > 1e-12]


def _probes(shares: list[float], inset: float) -> list[tuple[float, Draws]]:
    """The draws to try, with their weights: two opposite corners of each box. A misplaced cut moves one of them."""
    sums = {sum(some) for count in (1, 2) for some in combinations(shares, count)}
    ratios = {one / (one + other) for one, other in permutations(shares, 2) if one + other}
    boxes = product(_intervals(sums, inset), _intervals(sums | ratios, inset))
    return [(width * height / 2, corner) for (width, xs), (height, ys) in boxes for corner in zip(xs, ys, strict=True)]


def _reach(story: RequestStory) -> tuple[int, int]:
    """Sorts requests by their accepted drafts, then by how far from the first branch those lay."""
    paths = [event.path[: len(story.tokens) - event.root] for event in story.decodes]
    return sum(len(path) - 1 for path in paths), sum(node - depth for path in paths for depth, node in enumerate(path))


def assert_exact_distribution(play: Callable[[Scenario], JudgedRun], request: Request, positions: int) -> None:
    """The first `positions` tokens after prefill have exactly the target's distribution. Needs scripted draws.

    `play` is `run` with its settings bound. Each position is tested after the draws that led deepest into the tree.
    """

    def scripted(id: str, draws: tuple[Draws, ...]) -> Request:
        sampling = replace(request.sampling, top_k=VOCABULARY, draws=draws)
        return replace(request, id=id, max_new_tokens=len(draws), sampling=sampling, ignore_eos=True)

    before: tuple[Draws, ...] = ((0.5, 0.5),)
    for index in range(1, positions + 1):
        scout = play(Scenario.together(scripted("scout", (*before, (0.5, 0.5)))))
        expected, tolerance = _distribution(scout.stories["scout"], index), scout.tolerance
        inset = tolerance.logprob if tolerance.between_settings is None else _EXACT_INSET
        probes = _probes(list(expected.values()), inset)
        run = play(Scenario.together(*(scripted(f"draw{n}", (*before, draws)) for n, (_, draws) in enumerate(probes))))
        actual: Counter[int] = Counter()
        for (weight, _), output in zip(probes, run.outputs.values(), strict=True):
            actual[output.tokens[index]] += weight  # type: ignore[assignment]
        if (error := max(abs(actual[token] - share) for token, share in expected.items())) > 4 * inset:
            wanted, found = (str({t: round(p, 6) for t, p in sorted(one.items())}) for one in (expected, actual))
            claim, story = "the verifier's distribution is not the target's", run.stories["draw0"]
            raise Failure(story.finding_at(Phase.ACCEPT, claim, index, expected=wanted, actual=found, margin=error))
        before = max(run.stories.values(), key=_reach).request.sampling.draws
