"""After a cache hit, both caches' KV, the draft trees and the acceptance equal a cold run's."""

from dataclasses import replace

from specparity.harness import (
    Evict,
    Evidence,
    Feature,
    Request,
    Scenario,
    assert_hits_are_whole,
    assert_matches_golden,
    assert_repeats_accept_as_many,
    assert_same_speculation,
    each,
    matrix,
    pairs,
)


@matrix(
    workload=["repeat", "fork", "evict_target", "evict_draft"],
    drafter=["eagle", "draft_model"],
    page_size=[1, 4, 16],
    topk=[4],
)
def test_warm_equals_cold(run, baseline, needs, require, settings, workloads, workload):
    needs(Feature.PREFIX_CACHE)
    warm = run(settings, workloads[workload])
    assert_same_speculation(warm, baseline(settings.as_bare(), workloads[workload]))
    assert_matches_golden(warm, workload)
    if settings.dtype == "bfloat16" and not warm.trace:
        run(settings, workloads["brief"])
    require(Evidence.CACHE_HITS)
    if workload.startswith("evict"):
        require(Evidence.UNEQUAL_MATCHES)


def test_a_hit_costs_neither_reuse_nor_acceptance(run, baseline, needs, require, settings, workloads):
    """From hit lengths and accepted counts alone, which is all that most engines show."""
    needs(Feature.PREFIX_CACHE)
    warm = run(settings, workloads["again"])
    assert_hits_are_whole(warm, baseline(replace(settings, drafter=None), workloads["again"]))
    assert_repeats_accept_as_many(warm)
    require(Evidence.CACHE_HITS)


@each(drafter=["eagle3", "mtp", "pard", "dflash", "ngram"], page_size=[4, 16], overlap=[False, True])
def test_each_drafter_keys_its_own_stream(run, needs, require, settings, workloads):
    needs(Feature.PREFIX_CACHE, Feature.ORACLE)
    warm = run(settings, workloads["fork"])
    if not (warm.trace or workloads.default_adapter):
        assert_matches_golden(warm, "fork")
    require(Evidence.CACHE_HITS)


@pairs(
    commit_policy=["all_reusable", "per_request", "per_conversation"],
    drafter=["eagle", "pard"],
    overlap=[False, True],
    target=["dense", "hybrid"],
    page_size=[4, 1],
)
def test_chunks_are_committed_by_policy(run, baseline, needs, require, settings, workloads):
    needs(Feature.PREFIX_CACHE, Feature.ORACLE)
    raced = run(replace(settings, chunk_size=8), workloads["racing"])
    if not raced.trace:
        assert_hits_are_whole(raced, baseline(replace(settings.as_chain(), drafter=None), workloads["racing"]))
    require(Evidence.CACHE_HITS, Evidence.MIXED_STEPS)
    if raced.trace and settings.commit_policy == "per_conversation":
        require(Evidence.SUPERSEDED)


@each(workload=["repeat", "fork", "evict_state", "evict_draft"], page_size=[1, 16], target=["hybrid"], topk=[4])
def test_recurrent_states_are_reused(run, baseline, needs, require, settings, workloads, workload):
    needs(Feature.PREFIX_CACHE, Feature.ORACLE if settings.target == "hybrid" else Feature.TRACE)
    warm = run(settings, workloads[workload])
    if not warm.trace:
        assert_hits_are_whole(warm, baseline(replace(settings.as_chain(), drafter=None), workloads[workload]))
    require(Evidence.SAVED_STATE_HITS if settings.target == "hybrid" else Evidence.CACHE_HITS)


def test_a_turn_supersedes_only_its_own_conversation(serve, require, workloads):
    """The end of the earlier turn has left the cache already, and a stranger's blocks lie idle."""
    stranger, first, second = (prompt[:12] for prompt in workloads.prompts.repetitive[:3])
    turns = [Request(f"turn{n}", prompt, 6, conversation="c") for n, prompt in enumerate((first, second))]
    before = Scenario.in_turn(Request("stranger", stranger, 6), turns[0])
    scenario = Scenario((*before.events, Evict("target", keep=8), *Scenario.in_turn(turns[1]).events))
    serve(scenario, commit_policy="per_conversation")
    require(Evidence.SUPERSEDED)
