"""Greedy tokens that miss the reference's best by no more than noise, but too often."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from specparity.harness.tolerance import Tolerance
from specparity.harness.verdicts import Finding, Phase

RIVALS = 8


@dataclass(frozen=True)
class Choice:
    """One greedy token."""

    regret: float
    margins: tuple[float, ...]
    """The best logprob minus each of the best `RIVALS`."""
    reproduce: str | None


def too_much_regret(choices: Collection[Choice], tolerance: Tolerance) -> Finding | None:
    """The choices must be at distinct positions, since an engine repeats its noise where it repeats its work."""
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
