"""Workloads that strain memory and limits."""

from specparity.engine.requests import Request
from specparity.engine.scenario import Abort, Scenario, ScenarioEvent, Wait
from specparity.harness.workloads.builder import Builder


def crowd(make: Builder) -> Scenario:
    """Six requests that outgrow a small `max_total_tokens`. Some share a prefix, and one is aborted."""
    shared = make.prompts.long[0][:16]
    prompts = [shared + prompt[:2] if n % 2 else prompt for n, prompt in enumerate(make.some(6))]
    requests = make.requests("r", prompts, 0.7, ignore_eos=True)
    return make.scenario(requests[:4], Wait(5), Abort("r3"), requests[4:])


def aborts(make: Builder) -> Scenario:
    """Requests are aborted before they start, in prefill, while decoding and in their last step. Others run on."""
    doomed = make.requests("doomed", (make.prompts.long[0], *make.some(3)), ignore_eos=True)
    brief, survivors = make.request("brief", make.some(1)[0], max_new_tokens=2), make.prompts.repetitive[:2]
    return make.scenario(
        make.requests("survivor", survivors, 0.6),
        doomed,
        brief,
        Abort("doomed1"),
        Wait(1),
        Abort("doomed0"),
        Wait(1),
        Abort("brief"),
        Abort("doomed2"),
        make.request("successor", make.prompts.long[0], 0.3),
        Wait(2),
        Abort("doomed3"),
    )


def at_the_limit(make: Builder) -> Scenario:
    """For a `max_model_len` of 48: prompts that end one to nine tokens short of it."""
    prompt, rooms = make.prompts.long[-1], (1, 2, 3, 5, 9, 2, 2, 3, 2, 2)
    return make.scenario(make.requests("r", (prompt[n:][: 48 - room] for n, room in enumerate(rooms))))


def endings(make: Builder) -> Scenario:
    """Requests end by their length, at a stop, and by an abort: early, midway and in their last step."""
    prompts = [prompt[:4] for prompt in make.revealing]
    whole = make.requests("whole", prompts[:3], 0.4, ignore_eos=True)
    stopped = make.requests("stopped", prompts[3:6], 0.5, stop_tokens=tuple(range(5, 256, 12)))
    events: list[ScenarioEvent | Request] = [*whole, *stopped, Wait()]
    for n, (steps, tokens) in enumerate(((1, 20), (2, 2), (2, 3), (3, 4), (3, 20), (4, 5))):
        doomed = make.request(f"doomed{n}", prompts[n], max_new_tokens=tokens, ignore_eos=True)
        events += [doomed, Wait(steps), Abort(doomed.id)]
    return make.scenario(events, Wait(), make.requests("after", prompts[:4], 0.3, ignore_eos=True))
