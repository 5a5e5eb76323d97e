"""Generated trials: a few short requests, and what happens to the engine between their arrivals."""

from collections.abc import Iterator

from hypothesis import strategies as st

from specparity.engine.scenario import (
    Abort,
    CacheName,
    Event,
    Evict,
    LoadAdapter,
    Scenario,
    Submit,
    UnloadAdapter,
    Wait,
)
from specparity.harness.exploring.choices import Choices
from specparity.harness.exploring.requests import Requests, Submission
from specparity.harness.exploring.settings import capacities, features
from specparity.harness.exploring.trials import Trial
from specparity.harness.inside import ReferenceSubject
from specparity.harness.workloads.builder import Builder

_ADAPTER_NAMES = ("x", "y", "z")


class _Script:
    def __init__(self, requests: Requests) -> None:
        self.requests, self.choose, self.make = requests, requests.choose, requests.make
        self.with_adapters = self.choose.one_in(2 if requests.settings.graphs else 3) or bool(self.make.default_adapter)
        self.rarity = self.choose.among((8, 4, 2))
        self.loaded: dict[str, str] = {}
        self.earlier: list[Submission] = []

    def adapter(self) -> Iterator[Event]:
        """A name may come to stand for other weights, and the same weights may have two names."""
        sources = (*self.make.info.adapters, *filter(None, [self.make.default_adapter] * 4))
        if self.with_adapters and (not self.loaded or self.choose.one_in(3)):
            name, source = self.choose.among(_ADAPTER_NAMES), self.choose.among(sources)
            self.loaded[name] = source
            yield LoadAdapter(name, source)

    def arrival(self) -> Iterator[Event]:
        choose, requests = self.choose, self.requests
        yield from self.adapter()
        name = choose.among((*self.loaded, *self.loaded, None))
        if self.earlier and not choose.one_in(3):
            relative = choose.among(self.earlier)
            prompt = requests.related_prompt(relative)
            name = relative[0].adapter if relative[0].adapter in (*self.loaded, None) and choose.one_in(2) else name
            # Some steps let the relative publish its blocks while it still runs.
            yield from [Wait(choose.between(1, 3))] * choose.one_in(2)
        else:
            prompt = requests.fresh_prompt()
        source = self.loaded[name] if name else None
        request = requests.request(f"r{len(self.earlier)}", prompt, name, source, self.rarity)
        self.earlier.append((request, source))
        yield Submit(request)

    def interlude(self) -> Iterator[Event]:
        choose = self.choose
        if choose.one_in(2):
            yield Wait(choose.among((None, None, 1, 1, 2, 3, 5)))
            if choose.one_in(4):
                caches: tuple[CacheName, ...] = ("target", "draft", "draft", "state")
                yield Evict(choose.among(caches), self.requests.near_a_boundary(16) * choose.one_in(2))
        if choose.one_in(7):
            yield Wait(choose.between(0, 3))
            yield Abort(choose.among(self.earlier[-3:])[0].id)
        if self.loaded and choose.one_in(8):
            name = choose.among(tuple(self.loaded))
            del self.loaded[name]
            yield UnloadAdapter(name)

    def events(self) -> Iterator[Event]:
        for _ in range(self.choose.among((2, 2, 3, 3, 3, 4, 4, 6))):
            yield from self.arrival()
            yield from self.interlude()


def _backends(subject: ReferenceSubject) -> tuple[str, ...]:
    usual = subject.settings.backend
    return (usual,) if subject.options.backend or subject.options.attention else (usual, usual, usual, "fused")


@st.composite
def trials(draw: st.DrawFn, subject: ReferenceSubject) -> Trial:
    """Every trial is valid, so an engine that refuses one is wrong."""
    choose = Choices(draw)
    settings = features(choose, subject.settings, _backends(subject))
    make = Builder(subject.prompts, subject.adapter.describe(), subject.decode, settings.drafter)
    scenario = Scenario(tuple(_Script(Requests(choose, settings, make, subject.oracle(settings).generate)).events()))
    return Trial(capacities(choose, settings, scenario), scenario)
