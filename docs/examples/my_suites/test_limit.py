"""An output ends at max_new_tokens, wherever in an accepted run that falls."""

from specparity.harness import Evidence, assert_same_tokens, matrix


@matrix(num_steps=[3, 5])
def test_limit_is_kept(run, baseline, require, settings, workloads):
    prompts = workloads.prompts.repetitive[:2]
    scenario = workloads.scenario(
        *(workloads.requests(f"limit{limit}-", prompts, max_new_tokens=limit) for limit in range(2, 8))
    )
    speculative = run(settings, scenario)
    assert_same_tokens(speculative, baseline(settings.as_plain(), scenario))
    for request in scenario.requests:
        assert len(speculative.outputs[request.id].tokens) <= request.max_new_tokens
    require(Evidence.STOPS_INSIDE_RUNS)
