"""With a draft model, mlx-lm's XTC sampler decides once for all the tokens of a step.

`apply_xtc` draws one random number a call, and `speculative_generate_step` samples all positions of a step in one call.
So XTC removes the top choices in runs, where it should decide anew for each token, and the output has another
distribution.

Models: `specparity models DIR`.
"""

from itertools import pairwise
from statistics import fmean
from typing import Any

import mlx.core as mx
from mlx_lm.sample_utils import make_sampler

from findings._mlx import Model
from findings.common import main


def repeats(target: Model, **keywords: Any) -> float:
    """How often XTC treats a token as it did the one before. It is so cold that only XTC avoids the best token."""
    mx.random.seed(0)
    sampler = make_sampler(temp=1e-4, xtc_probability=0.5, xtc_threshold=1e-3)
    responses = target.responses(count=600, sampler=sampler, **keywords)
    best = [one.token == one.logprobs.argmax().item() for one in responses]
    return round(fmean(before == after for before, after in pairwise(best)), 2)


def compare() -> tuple[object, object]:
    target = Model("dense")
    plain, drafted = repeats(target), repeats(target, draft_model=target.network, num_draft_tokens=3)
    return plain, plain if abs(plain - drafted) < 0.11 else drafted  # Four standard errors.


if __name__ == "__main__":
    main(compare)
