"""Errors that a short case cannot tell from noise do not add up over many tokens."""

import math

from specparity.harness import Feature, Wait

ENOUGH_TOKENS = {"float64": 512, "float32": 512, "float16": 1024}
"""Coarser formats excuse more near misses, and get `MOST_TOKENS`."""
MOST_TOKENS = 2048


def test_near_misses_do_not_add_up(run, needs, settings, workloads, whole_run):
    """It makes all its tokens itself, so its verdict is the same alone, in a shard and in a whole run."""
    needs(Feature.LOGPROBS)
    prompts = (*workloads.prompts.long, *workloads.prompts.short)
    starts = dict.fromkeys(prompt[: -cut or None] for cut in range(0, 48, 3) for prompt in prompts if cut < len(prompt))
    enough = ENOUGH_TOKENS.get(workloads.info.precision, MOST_TOKENS)
    count = math.ceil(enough / (2 * workloads.prompts.new_tokens))
    requests = workloads.requests("r", list(starts)[:count], 2, ignore_eos=True)
    waves = ((*requests[first : first + 4], Wait()) for first in range(0, len(requests), 4))
    run(settings, workloads.scenario(workloads.witness("drafted", 0.4), *waves))
    whole_run.assert_regret_is_noise()
