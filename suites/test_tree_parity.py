"""Speculation changes no greedy token, and every draft tree and accepted path is the oracle's."""

from dataclasses import replace

from specparity.harness import (
    DRAFTERS,
    TARGETS,
    Evidence,
    Feature,
    Wait,
    assert_matches_golden,
    assert_same_tokens,
    each,
    listed,
    matrix,
    pairs,
)


@matrix(workload=["short", "long", "concurrent"], page_size=[1, 4, 16])
def test_speculation_matches_plain(run, baseline, settings, workloads, workload):
    speculative = run(settings, workloads[workload])
    assert_same_tokens(speculative, baseline(settings.as_plain(), workloads[workload]))
    assert_matches_golden(speculative, workload)


@matrix(workload=["short", "long", "concurrent"], topk=[2, 4, 8], page_size=[1, 4, 16])
def test_tree_matches_chain(run, baseline, needs, require, settings, workloads, workload):
    needs(Feature.TREES)
    tree = run(settings, workloads[workload])
    assert_same_tokens(tree, baseline(settings.as_bare().as_chain(), workloads[workload]))
    assert_same_tokens(tree, baseline(settings.as_plain(), workloads[workload]))
    assert_matches_golden(tree, workload)
    require(Evidence.OFF_FIRST_BRANCH_IN_BATCH)


@listed({"topk": 4})
def test_tree_matches_chain_alone_and_together(run, baseline, needs, require, settings, workloads):
    needs(Feature.TREES)
    together = workloads["short"]
    alone = workloads.scenario(*((request, Wait()) for request in together.requests))
    trees = [run(settings, scenario) for scenario in (together, alone)]
    for tree in trees:
        assert_matches_golden(tree, "short")
        assert_same_tokens(tree, baseline(settings.as_bare().as_chain(), together))
    require(Evidence.OFF_FIRST_BRANCH_IN_BATCH)


@each(shape=["1x4x3", "2x2x7", "3x4x4", "4x3x12", "5x4x16"], drafter=["eagle", "draft_model"], graphs=[False, True])
def test_any_tree_shape(run, baseline, needs, require, settings, workloads, shape):
    """A shape is steps x topk x draft tokens."""
    needs(Feature.TREES)
    num_steps, topk, num_draft_tokens = map(int, shape.split("x"))
    tree = run(replace(settings, num_steps=num_steps, topk=topk, num_draft_tokens=num_draft_tokens), workloads["short"])
    assert_same_tokens(tree, baseline(settings.as_plain(), workloads["short"]))
    assert_matches_golden(tree, "short")
    require(Evidence.OFF_FIRST_BRANCH)


@matrix(drafter=["eagle", "eagle3", "mtp"], page_size=[1, 4, 16], overlap=[False, True])
def test_wide_batches(run, baseline, settings, workloads):
    wide = run(replace(settings, max_num_seqs=32), workloads["wide"])
    assert_same_tokens(wide, baseline(replace(settings.as_plain(), max_num_seqs=32), workloads["wide"]))


@each(drafter=DRAFTERS, num_steps=[1, 3, 5], strict=[True, False])
def test_odd_prompts(run, require, settings, workloads):
    odd = run(settings, workloads["odd"])
    if odd.trace and settings.drafter == "ngram":
        require(Evidence.EMPTY_DRAFTS)


@pairs(
    drafter=[*DRAFTERS, None],
    target=TARGETS,
    topk=[1, 2, 4, 8],
    page_size=[1, 4, 16],
    graphs=[False, True],
    overlap=[False, True],
    chunk_size=[None, 13],
    commit_policy=["all_reusable", "per_request", "per_conversation"],
    strict=[True, False],
    backend=["torch", "fused"],
)
def test_features_together(run, baseline, require, settings, workloads):
    """Adapters, constraints, penalties, sampling, an abort and reused prefixes share each batch."""
    mixed = run(replace(settings, graph_sizes=(4,), max_num_seqs=4), workloads["mixed"])
    assert_same_tokens(mixed, baseline(settings.as_plain(), workloads["mixed"]))
    assert_matches_golden(mixed, "mixed")
    require(Evidence.CACHE_HITS, Evidence.MIXED_STEPS, Evidence.CONSTRAINT_CHANGED_TOKEN, Evidence.ABORTS)


@matrix(target=["hybrid", "moe"], topk=[4], page_size=[4], graphs=[True], overlap=[True], chunk_size=[13])
def test_everything_at_once(run, baseline, needs, require, settings, workloads):
    needs(Feature.LORA)
    mixed = run(replace(settings, graph_sizes=(4,), max_num_seqs=4), workloads["mixed"])
    assert_same_tokens(mixed, baseline(settings.as_plain(), workloads["mixed"]))
    assert_matches_golden(mixed, "mixed")
    require(Evidence.OFF_FIRST_BRANCH_IN_BATCH, Evidence.CACHE_HITS, Evidence.MIXED_ADAPTERS)
