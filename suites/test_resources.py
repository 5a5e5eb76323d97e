"""Every page has one owner at every step, and all are free or cached at idle, whatever ended their requests."""

from dataclasses import replace

from specparity.harness import DRAFTERS, TARGETS, Evidence, assert_same_tokens, each, pairs


@pairs(
    target=["dense", "hybrid"],
    topk=[1, 4],
    page_size=[1, 4, 16],
    overlap=[False, True],
    chunk_size=[None, 7],
    prefix_cache=[True, False],
    graphs=[False, True],
)
def test_preemption_changes_nothing(run, baseline, require, settings, workloads):
    crowded = run(replace(settings, max_total_tokens=128), workloads["crowd"])
    assert_same_tokens(crowded, baseline(settings.as_plain(), workloads["crowd"]))
    require(Evidence.PREEMPTIONS)
    if settings.overlap:
        require(Evidence.RELEASED_IN_FLIGHT)
    if settings.prefix_cache:
        require(Evidence.EVICTIONS)


@each(drafter=DRAFTERS[1:], target=TARGETS, overlap=[True, False], page_size=[4, 1], strict=[False, True])
def test_each_drafter_resumes(run, require, settings, workloads):
    run(replace(settings, max_total_tokens=112), workloads["crowd"])
    require(Evidence.PREEMPTIONS)


@pairs(overlap=[False, True], chunk_size=[None, 16], page_size=[1, 16], topk=[1, 4])
def test_aborts_leave_nothing_behind(run, require, settings, workloads):
    run(settings, workloads["aborts"])
    require(Evidence.ABORTS)
    if settings.overlap:
        require(Evidence.RELEASED_IN_FLIGHT)
