"""What an engine reports as accepted is what the oracle accepts, whatever else the engine is doing."""

from dataclasses import replace

from specparity.harness import Evidence, Feature, Wait, assert_acceptance_is_the_oracles, listed

POOL = 1024


@listed({}, full=[{"topk": 4, "num_steps": 2}, {"drafter": "draft_model"}])
def test_alone(run, needs, settings, workloads):
    needs(Feature.ORACLE)
    requests = workloads.requests("r", workloads.some(3), 0.5, ignore_eos=True)
    assert_acceptance_is_the_oracles(run(settings, workloads.scenario(*((one, Wait()) for one in requests))))


@listed(
    {},
    {"topk": 4, "num_steps": 2},
    {"topk": 4, "num_steps": 5, "num_draft_tokens": 16},
    {"drafter": "eagle3"},
    {"drafter": "draft_model"},
    full=[{"graphs": True, "overlap": True}, {"backend": "fused"}, {"tp": 2}, {"dp": 2}],
)
def test_batched(run, needs, require, settings, workloads):
    """Only from three steps on can a node's parent lie in another lane of the beam, so depths get a case each."""
    needs(Feature.ORACLE)
    requests = workloads.requests("r", workloads.some(8)[4:], 0.6, ignore_eos=True)
    assert_acceptance_is_the_oracles(run(settings, workloads.scenario(requests)))
    if settings.dtype == "bfloat16" and settings.topk > 1:
        run(settings, workloads["brief"])
    require(Evidence.BATCH_SHRANK, *[Evidence.OFF_FIRST_BRANCH] * (settings.topk > 1))


@listed({}, full=[{"topk": 4, "num_steps": 2, "page_size": 4}, {"drafter": "draft_model"}])
def test_warm(run, needs, require, settings, workloads):
    """A prompt comes again, and others part from it: early, where one slot weighs most, and at a block boundary."""
    needs(Feature.ORACLE, Feature.PREFIX_CACHE)
    trunk, tails = workloads.prompts.long[0], [prompt[:1] for prompt in workloads.some(6)]
    forks = [trunk[:at] + tail for at, tail in zip((2, 4, 32, 32, 32, 32), tails, strict=True)]
    later = workloads.requests("warm", (trunk, *forks), 0.4, ignore_eos=True)
    scenario = workloads.scenario(workloads.request("cold", trunk, 0.4, ignore_eos=True), Wait(), later)
    assert_acceptance_is_the_oracles(run(settings, scenario))
    require(Evidence.CACHE_HITS)


@listed({"page_size": 4, "overlap": True}, full=[{}, {"topk": 4, "num_steps": 2}])
def test_chunked(run, needs, require, settings, workloads):
    needs(Feature.ORACLE)
    prompts = (prompt[:21] for prompt in (*workloads.prompts.long, workloads.prompts.short[-1]))
    requests = workloads.requests("r", prompts, 0.4, ignore_eos=True)
    assert_acceptance_is_the_oracles(run(replace(settings, chunk_size=4), workloads.scenario(requests)))
    require(Evidence.CHUNKED)


@listed({}, full=[{"topk": 4, "num_steps": 2, "page_size": 4}])
def test_in_used_slots(run, needs, settings, workloads):
    """Earlier prompts, no two with the same start, have more tokens than the pool has slots."""
    needs(Feature.ORACLE)
    document = (workloads.prompts.long[-1] * 8)[:200]
    flood = workloads.requests("flood", ((first, *document) for first in range(3, 4 + POOL // 200)), max_new_tokens=1)
    requests = workloads.requests("r", workloads.some(2), 0.5, ignore_eos=True)
    scenario = workloads.scenario(*((one, Wait()) for one in flood), requests)
    assert_acceptance_is_the_oracles(run(replace(settings, max_total_tokens=POOL), scenario))
