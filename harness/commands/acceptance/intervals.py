"""How far a figure may move with other prompts of the same kind."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 2000
Interval = tuple[float, float]


def interval(totals: Sequence[int], steps: Sequence[int]) -> Interval | None:
    """The 95% bootstrap interval of sum(totals) / sum(steps), with an entry for each request. It needs two.

    Whole requests are drawn, because the steps of one are not independent.
    """
    kept = np.array([pair for pair in zip(totals, steps, strict=True) if pair[1]])
    if len(kept) < 2:
        return None
    generator = np.random.default_rng(0)
    sums = np.array([kept[generator.integers(len(kept), size=len(kept))].sum(0) for _ in range(RESAMPLES)])
    low, high = np.quantile(sums[:, 0] / sums[:, 1], (0.025, 0.975))
    return float(low), float(high)
