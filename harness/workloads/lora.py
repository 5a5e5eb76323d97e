"""Workloads that switch LoRA adapters."""

from specparity.engine.requests import Request
from specparity.engine.scenario import LoadAdapter, Scenario, UnloadAdapter, Wait
from specparity.harness.core.features import Feature, check_offered
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.workloads.builder import Builder


def _two_adapters(make: Builder) -> tuple[str, str]:
    check_offered(make.info, [Feature.LORA])
    return make.info.adapters[0], make.info.adapters[:2][-1]


def three_adapters(make: Builder) -> tuple[str, ...]:
    check_offered(make.info, [Feature.LORA])
    if len(make.info.adapters) < 3:
        raise Unsupported(f"the case needs three LoRA adapters, and {make.info.name} has {len(make.info.adapters)}")
    return make.info.adapters[:3]


def toggle(make: Builder) -> Scenario:
    """Batches on the base model, adapter A, the base again, adapter B and a mix. Each shrinks to one request."""
    a, b = _two_adapters(make)
    turns: dict[str, list[str | None]] = {
        "base": [None] * 3,
        "a": [a] * 3,
        "again": [None] * 2,
        "b": [b] * 2,
        "mixed": [None, b, a],
    }
    prompts, shares = make.some(4)[::-1], (0.45, 0.2, 0.15)
    events: list[Request | Wait] = []
    for turn, adapters in turns.items():
        for n, name in enumerate(adapters):
            events.append(make.request(f"{turn}{n}", prompts[n], shares[n], adapter=name, ignore_eos=True))
        events.append(Wait())
    return make.scenario(events)


def swap(make: Builder) -> Scenario:
    """One adapter name is bound to other weights while a request runs, with more adapters than LoRA slots."""
    a, b, c = three_adapters(make)
    prompt = make.prompts.long[0][:20]
    return make.scenario(
        LoadAdapter("style", a),
        make.request("first", prompt, 0.8, adapter="style", ignore_eos=True),
        make.request("base", prompt, 0.5, adapter=None),
        Wait(3),
        LoadAdapter("style", b),
        make.request("second", prompt, 0.5, adapter="style"),
        UnloadAdapter("style"),
        make.request("third", prompt, 0.4, adapter=c),
        Wait(),
        LoadAdapter("renamed", a),
        make.request("fourth", prompt, 0.3, adapter="renamed"),
        make.request("fifth", prompt, 0.3, adapter=b),
    )
