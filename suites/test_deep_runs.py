"""Long accepted runs are right. The prompts are those whose counts the most drafting bugs change."""

from specparity.harness import Evidence, Feature, assert_acceptance_is_the_oracles, listed

TREE = {"topk": 4, "num_steps": 5, "num_draft_tokens": 16}


@listed(
    TREE,
    {**TREE, "graphs": True, "overlap": True, "page_size": 4, "chunk_size": 4},
    {**TREE, "drafter": "draft_model", "overlap": True},
    {"num_steps": 6, "graphs": True},
    full=[{**TREE, "drafter": "eagle3"}, {**TREE, "drafter": "mtp"}, {**TREE, "target": "hybrid"}],
)
def test_deep_runs(run, needs, require, settings, workloads):
    needs(Feature.ORACLE)
    requests = workloads.requests("r", workloads.revealing[:7], 0.6, ignore_eos=True)
    assert_acceptance_is_the_oracles(run(settings, workloads.scenario(requests)))
    if settings.dtype == "bfloat16" and settings.topk > 1:
        run(settings, workloads["brief"])
    if settings.num_steps >= 4:
        require(Evidence.DEEP_RUNS)
