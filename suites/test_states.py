"""What a request leaves in the cache is the state after exactly its committed tokens, however it ended.

A recurrent state cannot be cut back as KV can, and engines save one only at the end of a state page. A sliding window
has dropped its older keys by then.
"""

from dataclasses import replace

from specparity.harness import Abort, Evidence, Feature, Unsupported, Wait, assert_hits_are_whole, listed

PAGE = 64
"""The smallest state page of vLLM and of SGLang, and a multiple of the reference engine's."""
CELLS = listed({"target": "hybrid"}, full=[{"target": "window", "overlap": True}, {"target": "hybrid", "num_steps": 5}])


def document(workloads, number, length):
    """No two begin alike."""
    return (workloads.some(8)[number][:1] + workloads.prompts.long[-1][number:] * 6)[:length]


@CELLS
def test_prompts_on_both_sides_of_a_page_end(run, needs, require, settings, workloads):
    needs(Feature.ORACLE, Feature.PREFIX_CACHE)
    prompts = [document(workloads, n, length) for n, length in enumerate((PAGE - 1, PAGE, PAGE + 1, 2 * PAGE + 2))]
    longer = [prompt + prompt[:3] for prompt in prompts]
    waves = {"cold": prompts, "again": prompts, "longer": longer}
    requests = (workloads.requests(name, wave, max_new_tokens=6, ignore_eos=True) for name, wave in waves.items())
    run(settings, workloads.scenario(*(part for wave in requests for part in (wave, Wait()))))
    require(Evidence.CACHE_HITS)


@CELLS
def test_answers_that_end_around_a_page_end(run, baseline, needs, require, settings, workloads):
    """The last step passes the page's end with drafts that are rejected or cut off. The next turn goes on from it."""
    needs(Feature.ORACLE, Feature.PREFIX_CACHE)
    # A hit may be a page shorter than without a drafter, so only the last, longer one can show that none is made.
    sizes = [*((PAGE - 8, PAGE + 8 + past) for past in (-1, 0, 1, 4)), (3 * PAGE + 2, 4)]
    first = workloads.scenario(
        workloads.request(f"r{n}", document(workloads, n, length), max_new_tokens=new, ignore_eos=True)
        for n, (length, new) in enumerate(sizes)
    )
    answers = baseline(settings.as_plain(), first).outputs
    prompts = (one.prompt + answers[one.id].tokens + one.prompt[:3] for one in first.requests)
    turns = workloads.requests("turn", prompts, max_new_tokens=6, ignore_eos=True)
    scenario = workloads.scenario(*first.events, Wait(), turns)
    assert_hits_are_whole(run(settings, scenario), baseline(replace(settings.as_chain(), drafter=None), scenario))
    require(Evidence.CACHE_HITS)


@CELLS
def test_an_abort_leaves_no_wrong_state(run, needs, require, settings, workloads):
    """A request is aborted as it crosses a page's end, beside one that goes on. Then its prompt comes again."""
    needs(Feature.ORACLE, Feature.ABORT)
    prompt = document(workloads, 0, 2 * PAGE - 3)
    aborted = workloads.request("aborted", prompt, max_new_tokens=200, ignore_eos=True)
    beside = workloads.request("beside", document(workloads, 1, 9), max_new_tokens=20, ignore_eos=True)
    again = workloads.request("again", prompt, max_new_tokens=12, ignore_eos=True)
    run(settings, workloads.scenario(aborted, beside, Wait(4), Abort("aborted"), Wait(), again))
    require(Evidence.ABORTS)


@CELLS
def test_a_preemption_leaves_no_wrong_state(run, needs, require, settings, workloads):
    """The requests fit the pool at first, and outgrow it as they pass the ends of two pages."""
    needs(Feature.ORACLE)
    prompts = (document(workloads, n, 12 + n) for n in range(8))
    requests = workloads.requests("r", prompts, max_new_tokens=2 * PAGE + 12, ignore_eos=True)
    run(replace(settings, max_total_tokens=16 * PAGE), workloads.scenario(requests))
    require(Evidence.PREEMPTIONS)


@CELLS
def test_a_slot_forgets_its_last_request(run, needs, settings, workloads):
    """More requests pass through than SGLang's ready file has slots for states."""
    needs(Feature.ORACLE)
    text = document(workloads, 0, 80)
    run(settings, workloads.scenario(workloads.requests("r", (text[n:][:3] for n in range(72)), max_new_tokens=3)))


@listed({"target": "hybrid"})
def test_a_step_without_drafts_follows_one_with(run, needs, require, settings, workloads):
    """Our engine has such steps when its lookup finds no match, and a server if it drafts only for small batches.

    So more requests join the first four, twice. The aborted ones only set the time.
    """
    needs(Feature.ORACLE)
    early = workloads.requests("r", workloads.prompts.repetitive[:3], max_new_tokens=120, ignore_eos=True)
    joins = []
    for name in "ab":
        clock = workloads.request(f"clock-{name}", document(workloads, 0, 5), max_new_tokens=60, ignore_eos=True)
        late = workloads.requests(name, workloads.some(6)[3:], max_new_tokens=4, ignore_eos=True)
        joins += [clock, Wait(12), Abort(clock.id), late]
    lookup = replace(settings, drafter="ngram") if settings.target == "hybrid" else settings
    if not run(lookup, workloads.scenario(early, *joins)).played.observed:
        raise Unsupported("only a trace or a probe shows a step without drafts")
    require(Evidence.EMPTY_DRAFTS)
