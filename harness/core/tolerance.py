"""How far a correct engine may be from the scorer. docs/methods.md gives the measurements and the statistics."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from specparity.engine.errors import InputError

if TYPE_CHECKING:
    from specparity.engine.trace import Array

FALSE_ALARM_RATE = 1e-3
"""The chance that a whole run fails a correct engine in any statistical test."""
MAX_STATISTICAL_TESTS = 1000
TEST_ALPHA = FALSE_ALARM_RATE / MAX_STATISTICAL_TESTS
LOST_BY_NOISE = 0.02
"""The share of accepted drafts that near-ties in a drafter may cost. They win as many as they lose."""
_BUNDLED_ERRORS = {"float64": (1e-9, 1e-9), "float32": (3e-4, 1e-4), "float16": (0.45, 0.1), "bfloat16": (3.0, 0.8)}
"""The errors allowed in a logit and in a cached value, on the bundled models."""
_REAL_ERRORS = {"float64": (1e-8, 1e-8), "float32": (5e-3, 5e-3), "float16": (0.5, 0.5), "bfloat16": (4.0, 4.0)}
_DRAFT_ERRORS = {"float64": 1e-9, "float32": 2e-4, "float16": 0.125, "bfloat16": 1.0}
"""The error allowed in a draft's score, for three steps of the noisiest bundled drafter."""
USUAL_PRECISION = "bfloat16"
"""The precision of a server that does not state one."""
_SPELLINGS = {
    "float64": r"float64|fp?64|double",
    "float32": r"float32|fp?32|float",
    "float16": r"float16|fp?16|half",
    "bfloat16": r"bfloat16|bf16",
    "8bit": r"8-?bit|(int|fp|q|w)8\w*",
    "4bit": r"[2-6]-?bit|(int|fp|nvfp|mxfp|nf|i?q|w)[2-6]\w*|awq|gptq",
}


@dataclass(frozen=True)
class Tolerance:
    logprob: float
    """The largest error of a logit or a logprob."""
    regret: float
    """The most by which a greedy token's logprob may fall short of the scorer's best."""
    scale: float = 0.0
    """The scale of the Laplace noise on the gap between two logprobs. It bounds the summed regret; 0 is no test."""
    kv: float = 0.0
    """The largest error of a cached key or value."""
    between_settings: float | None = None
    """How far the same engine's logits may move with its settings: 0 is bit for bit, None is as far as noise."""
    draft: float = 0.0
    """The largest error of a draft's logprob, and of the difference between two nodes' scores."""

    @property
    def exact(self) -> bool:
        """Whether every token must equal the scorer's choice."""
        return self.regret == 0

    def summed_regret_limit(self, margins: Array) -> float:
        """The summed regret that a correct engine exceeds with a chance below `TEST_ALPHA`.

        `margins` is [n, k]: at n distinct positions, the best logprob minus each candidate's. Laplace noise lets a
        candidate win with a chance of at most exp(-margin / scale) / 2, and Chernoff's bound sums these up.
        """
        import numpy as np

        if self.scale == 0:
            return 0.0
        # A larger regret fails by itself, so it need not be allowed for here.
        within = np.where(margins <= self.regret, margins, 0.0) / self.scale
        limits = []
        for tilt in np.geomspace(0.01, 4, 48):
            gains = 0.5 * (np.exp(np.minimum((tilt - 1) * within, 700)) - np.exp(-within))
            limits.append((np.log1p(gains.sum(axis=1)).sum() - math.log(TEST_ALPHA)) / tilt)
        return float(min(limits)) * self.scale


def against_the_oracle(dtype: str, num_steps: int, drafter_noise: float, *, bundled: bool) -> Tolerance:
    """The tolerance under the oracle. `drafter_noise` is a bundled drafter's error over the noisiest one's."""
    logit, kv = (_BUNDLED_ERRORS if bundled else _REAL_ERRORS)[dtype]
    draft = 2 * logit * num_steps
    if bundled:
        draft = _DRAFT_ERRORS[dtype] * drafter_noise * math.sqrt(max(num_steps / 3, 1))
    if dtype == "float64":
        return Tolerance(logit, regret=0, kv=kv, between_settings=logit, draft=draft)
    return Tolerance(logit, regret=2 * logit, kv=kv, draft=draft)


def mean_error_limit(scale: float, count: int) -> float:
    """The mean size of `count` Laplace errors exceeds this with a chance below `TEST_ALPHA` (a sub-gamma bound)."""
    rate = -math.log(TEST_ALPHA) / count
    return scale * (1 + math.sqrt(2 * rate) + rate)


def loss_limit(accepted: int) -> int:
    """The most of this many accepted drafts that noise may cost (a Poisson tail at `TEST_ALPHA`)."""
    mean, tail, lost = LOST_BY_NOISE * accepted, 1.0, -1
    while mean and tail > TEST_ALPHA:
        lost += 1
        tail -= math.exp(lost * math.log(mean) - mean - math.lgamma(lost + 1))
    return max(lost, 0)


@dataclass(frozen=True)
class Floor:
    """The noise that a precision is always allowed against a baseline, however quiet the control runs were."""

    error: float
    """The largest error of one logprob, or of the gap between two."""
    scale: float
    """The scale of the Laplace noise on such a gap."""


FLOORS = {
    "float64": Floor(0.001, 0.0001),
    "float32": Floor(0.05, 0.004),
    "float16": Floor(0.2, 0.02),
    "bfloat16": Floor(1.0, 0.15),
    "8bit": Floor(1.0, 0.2),
    "4bit": Floor(1.5, 0.3),
}


def floor_between_kernels(precision: str) -> Floor:
    """The floor between two releases, whose kernels may differ in a way that no control run on one of them shows.

    A float32 model may keep its KV and its attention's sums in float16, and a rare position magnifies that rounding.
    """
    floor = FLOORS[precision]
    return Floor(FLOORS["float16"].error, floor.scale) if precision == "float32" else floor


def precision_named(name: str) -> str:
    for precision, spellings in _SPELLINGS.items():
        if re.fullmatch(spellings, name.strip().lower()):
            return precision
    raise InputError(f"precision {name!r} is not one of {', '.join(FLOORS)}, nor a name such as bf16, fp8 or Q4_K_M")
