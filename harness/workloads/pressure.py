"""Workloads that strain memory and limits."""

from specparity.engine.scenario import Abort, Scenario, Wait
from specparity.harness.workloads.builder import Builder


def crowd(make: Builder) -> Scenario:
    """Requests that start small and outgrow a tight pool, with a shared prefix, and one that is aborted meanwhile."""
    shared = make.prompts.long[0][:16]
    prompts = [shared + prompt[:2] if n % 2 else prompt for n, prompt in enumerate(make.some(6))]
    requests = make.requests("r", prompts, 0.7, ignore_eos=True)
    return make.scenario(requests[:4], Wait(5), Abort("r3"), requests[4:])


def aborts(make: Builder) -> Scenario:
    """One is aborted before it starts, one in prefill, some while decoding and one in its last step."""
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
