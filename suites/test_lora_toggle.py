"""Adapters come and go between steps, and each request gets its own adapter's output and the graph made for it."""

from dataclasses import replace

from specparity.harness import Evidence, assert_matches_golden, each, pairs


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
def test_loading_while_running(run, require, settings, workloads):
    assert_matches_golden(run(settings, workloads["swap"]), "swap")
    require(Evidence.ADAPTER_CHANGED_OUTPUT, Evidence.CACHE_HITS)


@each(graphs=[False, True])
def test_more_adapters_than_slots(run, require, settings, workloads):
    """One request keeps its slot, the first and then the second, while the other slot changes hands."""
    prompt, (a, b, c) = workloads.prompts.repetitive[0], workloads.three_adapters()
    for first in (0, 1):
        brief = [workloads.request(f"r{n}", prompt, max_new_tokens=4, adapter=one) for n, one in enumerate((a, c) * 2)]
        staying = workloads.request("stays", prompt, 0.6, adapter=b, ignore_eos=True)
        run(replace(settings, max_loras=2), workloads.scenario(brief[:first], staying, brief[first:]))
    require(Evidence.MIXED_ADAPTERS)
