"""After an operator's flush, pause, sleep or reload, outputs and acceptance are as before."""

from specparity.harness import Upkeep, Wait, assert_repeats_accept_as_many, matrix


@matrix(kind=["flush", "pause", "sleep", "reload"])
def test_upkeep_changes_nothing(run, reach, settings, workloads, kind):
    """The same prompts come before and after, so a cache that outlived its contents shows. A pause comes mid-flight."""
    prompts = (workloads.prompts.repetitive[0], reach.document(reach.fitted(200, 48)))
    before, during, after = (
        workloads.requests(name, prompts, max_new_tokens=48, ignore_eos=True) for name in ("before", "during", "after")
    )
    running = (*during, Wait(1, seconds=0.03)) if kind == "pause" else ()
    scenario = workloads.scenario(before, Wait(), running, Upkeep(kind), Wait(), after)
    assert_repeats_accept_as_many(run(settings, scenario))
