"""Workloads that reuse prefixes. Forks lie at position 32 or 16, a block boundary at every page size up to 16."""

from collections.abc import Mapping

from specparity.engine.requests import Output
from specparity.engine.scenario import CacheName, Evict, Scenario, Wait
from specparity.harness.core.features import Feature
from specparity.harness.workloads.builder import Builder

_SHARE = 0.3


def repeat(make: Builder) -> Scenario:
    """Prompts from a cold cache, and then the same again. One ends exactly at a block boundary."""
    prompts = (make.lead + make.prompts.long[0], make.prompts.long[-1][:32])
    cold, warm = (make.requests(name, prompts, _SHARE) + make.witness(name, _SHARE) for name in ("cold", "warm"))
    return make.scenario(cold, Wait(), warm)


def brief(make: Builder) -> Scenario:
    """Outputs of five tokens, cold and then warm. In bfloat16, near-ties can explain any counts of a longer output."""
    cold, warm = (make.requests(name, make.revealing, max_new_tokens=5, ignore_eos=True) for name in ("cold", "warm"))
    return make.scenario(cold, Wait(), warm)


def again(make: Builder) -> Scenario:
    """Two prompts twice each, one request at a time, so that each cache hit has one source."""
    loop = make.prompts.repetitive[0]
    prompts = (make.lead + make.prompts.long[0] + loop,) * 2 + (loop,) * 2
    return make.scenario(*((request, Wait()) for request in make.requests("r", prompts, 0.6)))


def fork(make: Builder) -> Scenario:
    """Prompts that part from a cached one at a block boundary, just before it, just after it and at the start."""
    trunk, tail = make.prompts.long[0], make.prompts.repetitive[0][:4]
    forks = [make.lead + trunk[:at] + tail for at in (32, 31, 17)] + [tail[:1] + trunk[1:20]]
    later = make.requests("fork", forks, _SHARE) + make.witness("witness", _SHARE)
    return make.scenario(make.request("trunk", make.lead + trunk, _SHARE), Wait(), later)


def _evicting(make: Builder, cache: CacheName) -> Scenario:
    prompt, other = make.prompts.long[0], make.prompts.long[-1][:20]
    cold, partly, none = (make.requests(name, (prompt, other), 0.2) for name in ("cold", "partly", "none"))
    return make.scenario(cold, Wait(), Evict(cache, keep=18), partly, Wait(), Evict(cache), none[:1])


def evict_target(make: Builder) -> Scenario:
    """Prompts are cached, and come again after part and then all of the target's cache was evicted."""
    return _evicting(make, "target")


def evict_draft(make: Builder) -> Scenario:
    """As `evict_target`, for the drafter's cache."""
    return _evicting(make, "draft")


def evict_state(make: Builder) -> Scenario:
    """As `evict_target`, for the saved recurrent states of a hybrid target."""
    return _evicting(make, "state")


def racing(make: Builder) -> Scenario:
    """A prompt comes again while its first request still runs, and then a conversation takes another turn."""
    prompt, tail = make.prompts.long[0], make.prompts.repetitive[0][:4]
    talk = "talk" if Feature.TRACE in make.info.features else None  # No server's API names a conversation.
    return make.scenario(
        make.request("first", prompt, _SHARE, conversation=talk),
        Wait(3),
        make.request("racer", prompt + tail * 3, _SHARE),
        Wait(),
        make.request("turn", prompt[:17] + tail, _SHARE, conversation=talk),
        Wait(),
        make.request("last", prompt, 0.2),
    )


def draining(make: Builder) -> Scenario:
    """The last rows of the batch end first, and the longest request runs on alone."""
    prompts = sorted((prompt[:6] for prompt in make.revealing), key=len)
    distinct = list({prompt[:1]: prompt for prompt in prompts}.values())[:6]
    shares = (0.7, 0.35, 0.3, 0.25, 0.2, 0.15)
    return make.scenario(make.request(f"r{n}", one, shares[n], ignore_eos=True) for n, one in enumerate(distinct))


def revisited(make: Builder, scenario: Scenario, outputs: Mapping[str, Output]) -> Scenario:
    """The scenario, and then turns that go on from the start, the middle and the end of each of its outputs."""
    turns = []
    for request in scenario.requests:
        tokens = outputs[request.id].tokens
        cuts = zip((0, len(tokens) // 2, len(tokens)), make.some(3), strict=True)
        prompts = (request.prompt + tokens[:kept] + other[:1] for kept, other in cuts)
        turns += make.requests(f"{request.id}-turn", prompts, 0.25, ignore_eos=True)
    return Scenario((*scenario.events, Wait(), *Scenario.together(*turns).events))
