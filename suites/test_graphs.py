"""Under padded graphs every live row is finite, and a replay equals eager execution in drafts as well as tokens."""

from dataclasses import replace

from specparity.harness import (
    DRAFTERS,
    Evidence,
    Feature,
    Wait,
    assert_matches_golden,
    assert_same_speculation,
    each,
    matrix,
)


def padded_replays(settings):
    if settings.drafter is None:
        return [Evidence.PADDED_DECODE]
    return [Evidence.PADDED_DRAFT, Evidence.PADDED_VERIFY, Evidence.PADDED_DRAFT_EXTEND]


@matrix(topk=[1, 4], batch_size=[1, 2, 3, 4, 5, 6, 7, 8])
def test_replay_equals_eager(run, baseline, require, settings, workloads, batch_size):
    requests = workloads.requests("r", workloads.some(8), 0.4, ignore_eos=True)
    requests = (workloads.witness("witness", workloads.ample(0.4)) + requests)[:8]
    graphs = replace(settings, graphs=True, graph_sizes=(batch_size + 1,))
    replayed = run(graphs, workloads.scenario(requests[:batch_size]))
    assert_same_speculation(replayed, baseline(settings.as_bare(), workloads.scenario(requests)))
    require(*padded_replays(settings))
    if not (replayed.drafter or replayed.played.acceptance_settings) and Feature.ACCEPTANCE in workloads.info.features:
        require(Evidence.COMPARED_DRAFTS)


@each(drafter=[None, *DRAFTERS], topk=[4, 1], strict=[True, False], overlap=[False, True])
def test_batches_grow_and_shrink(run, baseline, require, settings, workloads):
    """The largest batches fit no graph and run eagerly."""
    replayed = run(replace(settings, graphs=True, graph_sizes=(1, 3, 5)), workloads["tide"])
    assert_same_speculation(replayed, baseline(settings.as_bare(), workloads["tide"]))
    if not workloads.default_adapter:
        assert_matches_golden(replayed, "tide")
    require(Evidence.BATCH_GREW, Evidence.BATCH_SHRANK, *padded_replays(settings))


@each(target=["hybrid"], topk=[1, 4])
def test_prompts_shaped_like_a_step(run, settings, workloads):
    """A prefill with as many rows to a request as a graph has is still a prefill, alone and in a batch."""
    document, rows = workloads.prompts.long[0], settings.shape.num_draft_tokens
    alone, *together, single = workloads.requests(
        "r", (document[n:][:length] for n, length in enumerate((rows, rows, rows, 1))), 0.2
    )
    scenario = workloads.scenario(alone, Wait(), together, Wait(), single)
    run(replace(settings, graphs=True, graph_sizes=(2,)), scenario)
