"""Workloads: scenarios that are built from the prompts of whichever model is judged."""

from collections.abc import Callable, Mapping

from specparity.engine.requests import Output
from specparity.engine.scenario import Scenario
from specparity.harness.workloads import batches, lora, prefixes, pressure, stops
from specparity.harness.workloads.builder import Builder

NAMED: dict[str, Callable[[Builder], Scenario]] = {
    "short": batches.short,
    "long": batches.long,
    "concurrent": batches.concurrent,
    "odd": batches.odd,
    "wide": batches.wide,
    "tide": batches.tide,
    "mixed": batches.mixed,
    "toggle": lora.toggle,
    "swap": lora.swap,
    "repeat": prefixes.repeat,
    "brief": prefixes.brief,
    "again": prefixes.again,
    "fork": prefixes.fork,
    "evict_target": prefixes.evict_target,
    "evict_draft": prefixes.evict_draft,
    "evict_state": prefixes.evict_state,
    "racing": prefixes.racing,
    "draining": prefixes.draining,
    "endings": pressure.endings,
    "crowd": pressure.crowd,
    "aborts": pressure.aborts,
    "at_the_limit": pressure.at_the_limit,
    "unstopped": stops.unstopped,
}


class Workloads(Builder):
    """The `workloads` fixture. `workloads["short"]` is a named scenario, and the methods build others."""

    def __getitem__(self, name: str) -> Scenario:
        return NAMED[name](self)

    def three_adapters(self) -> tuple[str, ...]:
        """Three of the engine's LoRA adapters. With fewer, the case is `unsupported`."""
        return lora.three_adapters(self)

    def stopping(self, kind: str, unstopped: Mapping[str, Output]) -> Scenario:
        """Requests that stop early by `length`, `token`, `string` or `eos`, from the outputs of `"unstopped"`."""
        return stops.stopping(self, kind, unstopped)

    def extended(self, scenario: Scenario, outputs: Mapping[str, Output]) -> Scenario:
        """The scenario, then requests whose prompts are its prompts and outputs with a few other tokens added."""
        return stops.extended(self, scenario, outputs)

    def revisited(self, scenario: Scenario, outputs: Mapping[str, Output]) -> Scenario:
        """The scenario, then turns that go on from the start, the middle and the end of each of its outputs."""
        return prefixes.revisited(self, scenario, outputs)
