"""A target that drafts for itself has every draft accepted. That needs no oracle, and every run is a deep one."""

from dataclasses import replace

from specparity.harness import Evidence, Wait, listed


@listed(
    {"num_steps": 5},
    {"num_steps": 7, "graphs": True, "overlap": True, "page_size": 4, "chunk_size": 8},
    full=[{"target": "window", "page_size": 16}, {"tp": 2}],
)
def test_every_draft_is_accepted(run, require, settings, workloads):
    """From cold caches and after a hit. A wrong slot weighs most after a short prompt."""
    prompts = (*workloads.some(3), workloads.prompts.long[0])
    cold, warm = (workloads.requests(name, prompts, ignore_eos=True) for name in ("cold", "warm"))
    run(replace(settings, drafter="target"), workloads.scenario(cold, Wait(), warm))
    require(Evidence.CERTAIN_DRAFTS)
    if settings.num_steps >= 4:
        require(Evidence.DEEP_RUNS)
