"""Generated scenarios: a few short requests, and what happens to the engine between their arrivals."""

from collections.abc import Callable, Iterator

from specparity.engine.requests import Request, Tokens
from specparity.engine.scenario import (
    Abort,
    CacheName,
    Evict,
    LoadAdapter,
    Scenario,
    ScenarioEvent,
    Submit,
    UnloadAdapter,
    Wait,
)
from specparity.engine.settings import Settings
from specparity.harness.commands.explore.requests import Requests, Submission
from specparity.harness.commands.explore.settings import SeededRandom
from specparity.harness.core.features import Feature
from specparity.harness.workloads.builder import Builder

_ADAPTER_NAMES = ("x", "y", "z")


class Script:
    def __init__(self, requests: Requests) -> None:
        self.requests, self.choose, self.make = requests, requests.choose, requests.make
        self.with_adapters = self.choose.one_in(2 if requests.settings.graphs else 3) or bool(self.make.default_adapter)
        self.rarity = self.choose.among((8, 4, 2))
        self.loaded: dict[str, str] = {}
        self.earlier: list[Submission] = []

    def adapter(self) -> Iterator[ScenarioEvent]:
        """Sometimes loads a LoRA adapter. A name may be bound again, and the same weights may have two names."""
        sources = (*self.make.info.adapters, *filter(None, [self.make.default_adapter] * 4))
        if self.with_adapters and sources and (not self.loaded or self.choose.one_in(3)):
            name, source = self.choose.among(_ADAPTER_NAMES), self.choose.among(sources)
            self.loaded[name] = source
            yield LoadAdapter(name, source)

    def arrival(self) -> Iterator[ScenarioEvent]:
        choose, requests = self.choose, self.requests
        yield from self.adapter()
        name = choose.among((*self.loaded, *self.loaded, None))
        if self.earlier and not choose.one_in(3):
            relative = choose.among(self.earlier)
            prompt = requests.related_prompt(relative)
            name = relative[0].adapter if relative[0].adapter in (*self.loaded, None) and choose.one_in(2) else name
            # Some steps let the relative publish its blocks while it still runs.
            wait = Wait(choose.between(1, 3))
            if choose.one_in(2):
                yield wait
        else:
            prompt = requests.fresh_prompt()
        source = self.loaded[name] if name else None
        request = requests.request(f"r{len(self.earlier)}", prompt, name, source, self.rarity)
        self.earlier.append((request, source))
        yield Submit(request)

    def interlude(self) -> Iterator[ScenarioEvent]:
        choose = self.choose
        if choose.one_in(2):
            yield Wait(choose.among((None, None, 1, 1, 2, 3, 5)))
            if Feature.EVICT in self.make.info.features and choose.one_in(4):
                caches: tuple[CacheName, ...] = ("target", "draft", "draft", "state")
                yield Evict(choose.among(caches), self.requests.near_a_boundary(16) * choose.one_in(2))
        if choose.one_in(7):
            yield Wait(choose.between(0, 3))
            yield Abort(choose.among(self.earlier[-3:])[0].id)
        if self.loaded and choose.one_in(8):
            name = choose.among(tuple(self.loaded))
            del self.loaded[name]
            yield UnloadAdapter(name)

    def events(self) -> Iterator[ScenarioEvent]:
        for _ in range(self.choose.among((2, 2, 3, 3, 3, 4, 4, 6))):
            yield from self.arrival()
            yield from self.interlude()
        if self.choose.one_in(2):
            yield from self.later_turns()

    def later_turns(self) -> Iterator[ScenarioEvent]:
        """When all is over, some requests come back and reuse whatever the steps since have left in the caches."""
        yield Wait()
        for earlier, source in self.earlier[: self.choose.between(1, 3)]:
            if self.loaded.get(earlier.adapter or "") == source:
                prompt = self.requests.next_turn((earlier, source))
                yield Submit(self.requests.request(f"after-{earlier.id}", prompt, earlier.adapter, source, 8))


def scenario_for(
    choose: SeededRandom, settings: Settings, make: Builder, greedy: Callable[[Request, str | None], Tokens]
) -> Scenario:
    longest_output = choose.among((11, 11, 22))
    return Scenario(tuple(Script(Requests(choose, settings, make, greedy, longest_output)).events()))
