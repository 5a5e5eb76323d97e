"""Adapters come and go between steps, and each request gets its own adapter's output and the graph made for it."""

from dataclasses import replace

from specparity.harness import Evidence, Feature, assert_matches_golden, each, pairs


@pairs(
    drafter=["eagle", "draft_model", None],
    lora_specialization=[True, False],
    topk=[4, 1],
    strict=[True, False],
    overlap=[False, True],
)
def test_toggling_under_replay(run, require, settings, workloads):
    toggled = run(replace(settings, graphs=True, graph_sizes=(1, 4)), workloads["toggle"])
    assert_matches_golden(toggled, "toggle")
    require(
        Evidence.ADAPTER_CHANGED_OUTPUT,
        Evidence.MIXED_ADAPTERS,
        Evidence.REPLAYS_WITH_ADAPTERS,
        Evidence.REPLAYS_WITHOUT_ADAPTERS,
        Evidence.EVERY_GRAPH_REPLAYED,
    )


@each(topk=[1, 4], overlap=[False, True])
def test_toggling(run, require, settings, workloads):
    assert_matches_golden(run(settings, workloads["toggle"]), "toggle")
    require(Evidence.ADAPTER_CHANGED_OUTPUT)


@pairs(max_loras=[1, 2], graphs=[False, True], overlap=[False, True], topk=[4])
def test_loading_while_running(run, needs, require, settings, workloads):
    needs(Feature.TRACE)
    assert_matches_golden(run(settings, workloads["swap"]), "swap")
    require(Evidence.ADAPTER_CHANGED_OUTPUT, Evidence.CACHE_HITS)
