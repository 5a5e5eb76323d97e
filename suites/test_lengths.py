"""A server stays right, and its drafter useful, in long prompts, long outputs and conversations."""

from dataclasses import replace

from specparity.harness import Scenario, Unsupported, Wait, assert_drafter_works, assert_no_collapse

TOKENS = 48


def test_long_prompt(run, reach, settings, workloads):
    prompt = reach.document(reach.longest_prompt(TOKENS))
    run(settings, workloads.scenario(workloads.request("long", prompt, max_new_tokens=TOKENS, ignore_eos=True)))
    run(settings, workloads.scenario(workloads.witness("drafted", 1)))


def test_long_output(run, reach, settings, workloads):
    """Its second half is also asked for by itself, where the same drafts come early in a request."""
    prompt = workloads.prompts.repetitive[0]
    half = reach.fitted(reach.new_tokens, len(prompt)) // 2
    first = workloads.request("first half", prompt, max_new_tokens=half, ignore_eos=True)
    start = run(settings, Scenario.together(first))
    second = replace(first, id="second half", prompt=prompt + start.outputs[first.id].tokens)
    early = run(settings, Scenario.together(second))
    whole = run(settings, Scenario.together(replace(first, id="whole", max_new_tokens=2 * half)))
    assert_drafter_works(whole)
    assert_no_collapse(whole, early, "late in an output", before=start)


def test_acceptance_in_a_long_context(run, reach, settings, workloads):
    """One passage is repeated, a few times and up to the drafter's own limit, so both outputs are the same text."""
    passage = workloads.prompts.long[0][1:][:TOKENS]
    limit = workloads.info.boundaries.get("drafter context", 1 << 30) - 2 * TOKENS
    counts = 3, min(reach.longest_prompt(TOKENS) - 1, limit) // len(passage)
    prompts = (workloads.prompts.long[0][:1] + passage * count for count in counts)
    if counts[1] < 2 * counts[0]:
        raise Unsupported("the context is too short to grow")
    requests = workloads.requests("r", prompts, max_new_tokens=TOKENS, ignore_eos=True)
    short, long = (run(settings, Scenario.together(request)) for request in requests)
    assert_no_collapse(long, short, "in a long context")


def test_around_each_boundary(run, reach, settings, workloads):
    """Each request runs alone from a cold cache, so that its chunks and blocks begin where they are meant to."""
    if not (requests := list(reach.at_boundaries())):
        raise Unsupported("the server states no boundary within reach")
    for request in (*requests, *workloads.witness("drafted", 1)):
        run(settings, Scenario.together(request))


def test_conversation(run, baseline, reach, settings, workloads):
    """Each turn holds the last answer and a new passage, and a short request comes between any two."""
    turns, events, history = 4, [], ()
    size = reach.fitted(reach.prompt_tokens // 8, 0) // turns
    for n, aside in enumerate(workloads.some(turns)):
        prompt = history + reach.document(size - size // 4, 7 * n)[bool(history) :]
        turn = workloads.request(f"turn{n}", prompt, max_new_tokens=min(size // 4, TOKENS), ignore_eos=True)
        history = prompt + baseline(settings.as_plain(), Scenario.together(turn)).outputs[turn.id].tokens
        events += [turn, Wait(), workloads.request(f"aside{n}", aside, 0.5), Wait()]
    run(settings, workloads.scenario(events, workloads.witness("drafted", 1)))
