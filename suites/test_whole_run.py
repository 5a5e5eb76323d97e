"""Errors that no single case can tell from noise do not add up over the run. This suite runs last."""

from specparity.harness import Feature

ENOUGH_TOKENS = 160


def test_near_misses_do_not_add_up(run, needs, settings, workloads, whole_run):
    """Where few cases came before it, it makes the greedy tokens itself."""
    needs(Feature.LOGPROBS)
    run(settings, workloads.scenario(workloads.witness("drafted", 0.4)))
    for workload in ("short", "long"):
        if whole_run.greedy_tokens < ENOUGH_TOKENS:
            run(settings, workloads[workload])
    whole_run.assert_regret_is_noise()
