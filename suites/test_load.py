"""Under load and after it, a server answers every request rightly, and accepts as many drafts as before."""

from dataclasses import replace

from specparity.harness import Abort, Feature, Scenario, Wait, assert_repeats_accept_as_many


def canary(workloads):
    return workloads.request("canary", workloads.prompts.repetitive[0], max_new_tokens=48, ignore_eos=True)


def test_a_full_batch_drains(run, reach, settings, workloads):
    crowd = reach.crowd("r", reach.at_once - 1)
    run(settings, workloads.scenario(canary(workloads), crowd))


def test_a_full_batch_is_aborted(run, needs, reach, settings, workloads):
    """All ask for a long output, and hang up after a few steps."""
    needs(Feature.ABORT)
    before, longest = canary(workloads), reach.fitted(reach.new_tokens, 16)
    crowd = [replace(one, max_new_tokens=longest) for one in reach.crowd("r", reach.at_once)]
    load = (*crowd, Wait(8), *(Abort(one.id) for one in crowd))
    assert_repeats_accept_as_many(
        run(settings, workloads.scenario(before, Wait(), load, Wait(), replace(before, id="canary afterwards")))
    )


def test_around_each_batch_size(run, reach, settings, workloads):
    """One request fewer and one more than the server's largest graph or batch within reach."""
    size = max((size for size in workloads.info.batch_sizes if size < reach.at_once), default=2)
    for count in (size - 1, size, size + 1):
        run(settings, workloads.scenario(canary(workloads), reach.crowd("r", count - 1) if count > 1 else ()))


def test_canaries_outlive_arrivals_and_aborts(run, needs, reach, settings, workloads):
    needs(Feature.ABORT)
    before = canary(workloads)
    load = reach.staggered("r", before)
    assert_repeats_accept_as_many(
        run(settings, workloads.scenario(before, Wait(), load, Wait(), replace(before, id="canary afterwards")))
    )


def test_speed_up_is_measured(run, note_speed_up, reach, settings, workloads):
    """The ratios are information, and decide nothing. A first run takes the cost of warming up."""
    requests = workloads.requests("r", workloads.some(16), max_new_tokens=32, ignore_eos=True)
    run(settings, Scenario.together(canary(workloads)))
    for count in (1, len(requests)):
        note_speed_up(run(settings, Scenario.together(*requests[:count])))
