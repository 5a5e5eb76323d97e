"""Start-up succeeds at every size up to the bound that counts the drafter's rows, and no later batch exceeds it."""

from dataclasses import replace

from specparity.harness import DRAFTERS, Evidence, each


@each(
    drafter=[*DRAFTERS, None],
    max_num_seqs=[2],
    max_num_batched_tokens=[16, 21],
    graphs=[False, True],
    target=["dense", "hybrid", "moe"],
    topk=[4, 1],
    overlap=[False, True],
)
def test_warm_up_covers_the_largest_batch(run, require, settings, workloads):
    """Both prompts arrive at once and fill the budget between them, so the drafter adds its rows to a full batch."""
    settings = replace(settings, warmup=True, chunk_size=12, graph_sizes=(2,))
    run(
        settings,
        workloads.scenario(workloads.requests("r", (prompt[:26] for prompt in workloads.prompts.long[:2]), 0.5)),
    )
    require(Evidence.FULL_BATCHES)
