"""A scenario: what happens to an engine, in order, starting from cold caches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from specparity.engine.errors import insist
from specparity.engine.requests import Request

CacheName = Literal["target", "draft", "state"]


@dataclass(frozen=True)
class Submit:
    """Hand a request to the engine without waiting for it."""

    request: Request


@dataclass(frozen=True)
class Wait:
    """Let the engine run this many steps, or until it is idle. A scenario ends with the latter."""

    steps: int | None = None


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class Evict:
    """Drop the cache's idle blocks that reach past the first `keep` tokens of their sequence."""

    cache: CacheName
    keep: int = 0


@dataclass(frozen=True)
class LoadAdapter:
    """Bind `name` to a LoRA adapter: a bundled one's name, or a PEFT folder. Earlier requests keep theirs."""

    name: str
    source: str


@dataclass(frozen=True)
class UnloadAdapter:
    name: str


ScenarioEvent = Submit | Wait | Abort | Evict | LoadAdapter | UnloadAdapter


@dataclass(frozen=True)
class Scenario:
    events: tuple[ScenarioEvent, ...]

    def __post_init__(self) -> None:
        ids = Counter(request.id for request, _ in self.submissions())
        for request_id, count in ids.items():
            insist(count == 1, f"request id {request_id!r} is submitted {count} times")

    @classmethod
    def together(cls, *requests: Request) -> "Scenario":
        return cls(tuple(map(Submit, requests)))

    @classmethod
    def in_turn(cls, *requests: Request) -> "Scenario":
        return cls(tuple(event for request in requests for event in (Submit(request), Wait())))

    @property
    def requests(self) -> tuple[Request, ...]:
        return tuple(event.request for event in self.events if isinstance(event, Submit))

    def submissions(self) -> Iterator[tuple[Request, str | None]]:
        """Each request, with the source of the adapter that its name stood for when it was submitted."""
        sources: dict[str | None, str | None] = {None: None}
        submitted = set()
        for event in self.events:
            match event:
                case LoadAdapter(name, source):
                    sources[name] = source
                case UnloadAdapter(name):
                    insist(sources.pop(name, None), f"adapter {name!r} is unloaded but not loaded")
                case Abort(request_id):
                    insist(request_id in submitted, f"request {request_id!r} is aborted but not submitted")
                case Submit(request):
                    loaded = request.adapter in sources
                    insist(loaded, f"request {request.id!r} names adapter {request.adapter!r}, which is not loaded")
                    submitted.add(request.id)
                    yield request, sources[request.adapter]
