"""A scenario: what happens to an engine, in order, starting from cold caches."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from specparity.engine.errors import insist
from specparity.engine.requests import Request

CacheName = Literal["target", "draft", "state"]
"""The target's KV cache, the drafter's KV cache, or the saved recurrent states of a hybrid target."""
UpkeepKind = Literal["flush", "pause", "sleep", "reload"]
"""Empty the prefix cache; pause and resume; give memory back and wake up; load the same weights again."""


@dataclass(frozen=True)
class Submit:
    """Hand a request to the engine without waiting for it."""

    request: Request
    """Its id must be new in the scenario."""


@dataclass(frozen=True)
class Wait:
    """Let the engine run. Every scenario ends with an implied `Wait()`."""

    steps: int | None = None
    """How many engine steps. None waits until all requests have ended. A server shows no steps: see `seconds`."""
    seconds: float = 0.0
    """How long a server is left to run in place of `steps`, so that requests arrive apart."""

    def __post_init__(self) -> None:
        insist(0 <= self.seconds <= 3600, f"a wait of {self.seconds} seconds is not from 0 to 3600")


@dataclass(frozen=True)
class Abort:
    """Cancel a request. On a server, one that is aborted after n steps is given up after n tokens."""

    request_id: str
    """A request that was submitted earlier. Nothing happens if it has ended."""


@dataclass(frozen=True)
class Evict:
    """Drop blocks that no running request holds from one prefix cache. It needs `Feature.EVICT`."""

    cache: CacheName
    """The cache to drop them from. The others keep theirs."""
    keep: int = 0
    """Blocks that lie within the first `keep` tokens of their sequence stay."""


@dataclass(frozen=True)
class LoadAdapter:
    """Bind a name to a LoRA adapter. Requests that were submitted earlier keep the weights that they had."""

    name: str
    """What requests give as their `adapter`."""
    source: str
    """One of `EngineInfo.adapters`. The reference engine also takes a PEFT folder."""


@dataclass(frozen=True)
class UnloadAdapter:
    """Free the name of a LoRA adapter. Requests that were submitted earlier keep their weights."""

    name: str
    """As given to `LoadAdapter`."""


@dataclass(frozen=True)
class Upkeep:
    """An operator's call that must change no later answer. It needs `Feature.UPKEEP`, which only servers have."""

    kind: UpkeepKind
    """One of `EngineInfo.upkeep`. A `pause` comes while requests run, and the others wait for their end."""

    def __post_init__(self) -> None:
        insist(self.kind in get_args(UpkeepKind), f"upkeep {self.kind!r} is not one of {get_args(UpkeepKind)}")


ScenarioEvent = Submit | Wait | Abort | Evict | LoadAdapter | UnloadAdapter | Upkeep
"""Anything that a scenario can do to an engine."""


@dataclass(frozen=True)
class Scenario:
    """What happens to an engine in one run, starting from cold caches."""

    events: tuple[ScenarioEvent, ...]
    """In the order in which they happen."""

    def __post_init__(self) -> None:
        ids = Counter(request.id for request, _ in self.submissions())
        for request_id, count in ids.items():
            insist(count == 1, f"request id {request_id!r} is submitted {count} times")

    @classmethod
    def together(cls, *requests: Request) -> "Scenario":
        """Submits all the requests at once, so that they share batches."""
        return cls(tuple(map(Submit, requests)))

    @classmethod
    def in_turn(cls, *requests: Request) -> "Scenario":
        """Submits each request when the one before has ended, so that it runs alone and may hit the cache."""
        return cls(tuple(event for request in requests for event in (Submit(request), Wait())))

    @property
    def requests(self) -> tuple[Request, ...]:
        """All requests, in the order of their submission."""
        return tuple(event.request for event in self.events if isinstance(event, Submit))

    def submissions(self) -> Iterator[tuple[Request, str | None]]:
        """Each request, with the `source` that its adapter's name stood for when it was submitted."""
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
