"""The typed trace: everything that an engine did, in the order in which its host learned of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from specparity.engine.requests import Tokens
from specparity.engine.scenario import CacheName

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

GraphKind = Literal["decode", "draft", "verify", "draft_extend"]
Ending = Literal["finished", "aborted", "preempted"]
EvictionCause = Literal["pressure", "asked", "superseded"]


@dataclass(frozen=True)
class DraftTree:
    """Node 0 is the root, and a parent comes before its children."""

    tokens: Tokens
    parents: tuple[int, ...]
    """-1 for the root."""
    scores: tuple[float, ...]
    """The drafter's log probability of each node's path. Zero where the drafter has none."""
    expanded: tuple[Tokens, ...] = ()
    """The paths below the root whose children the drafter scored, kept or not."""

    @property
    def paths(self) -> tuple[Tokens, ...]:
        """Each node as the tokens that lead to it from the root, which says nothing of the order of storage."""
        paths: list[Tokens] = [()]
        for token, parent in zip(self.tokens[1:], self.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        return tuple(paths)


@dataclass(frozen=True)
class Event:
    step: int


@dataclass(frozen=True)
class Admitted(Event):
    """A request got pages, at first or after a preemption, and skips `hit` of its `known` tokens."""

    request: str
    known: int
    hit: int


@dataclass(frozen=True)
class Launched(Event):
    prefills: tuple[tuple[str, int, int], ...]
    """Request, start and end of each chunk."""
    decodes: tuple[str, ...]


@dataclass(frozen=True)
class Settled(Event):
    """Follows all that the host learned from the step."""


@dataclass(frozen=True)
class Prefilled(Event):
    request: str
    start: int
    end: int
    logits: Array
    """[vocab], after position `end - 1`."""


@dataclass(frozen=True)
class Decoded(Event):
    """One request's share of a step. Without speculation the tree is its root alone."""

    request: str
    root: int
    """The root's position."""
    tree: DraftTree
    path: tuple[int, ...]
    """The accepted nodes, from the root down."""
    tokens: Tokens
    """The accepted drafts and the bonus token, before any stop cuts them."""
    logits: Array
    """[len(tokens), vocab]: the row that each token was chosen from."""
    finite: Mapping[str, tuple[bool, ...]]
    """For each pass, whether each row that it computed for this request is finite."""


@dataclass(frozen=True)
class Released(Event):
    """A request gave its pages back."""

    request: str
    reason: Ending
    kv: Mapping[str, Array]
    """By cache, [layers, 2, positions, kv_heads, head_dim] for the positions that it had settled."""
    routing: tuple[Tokens, ...] | None
    """The target's choices at the same positions."""


@dataclass(frozen=True)
class Published(Event):
    """The request's page that ends at position `end` may now be reused."""

    cache: CacheName
    page: int
    request: str
    end: int


@dataclass(frozen=True)
class Evicted(Event):
    cache: CacheName
    page: int
    cause: EvictionCause


@dataclass(frozen=True)
class Pages(Event):
    """Who has each of a cache's pages, which are numbered from 1 to `total`."""

    cache: CacheName
    total: int
    free: tuple[int, ...]
    idle: tuple[int, ...]
    """Published, and held by no request."""
    held: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class GraphKey:
    kind: GraphKind
    size: int
    lora: bool


@dataclass(frozen=True)
class Captured(Event):
    key: GraphKey


@dataclass(frozen=True)
class Sealed(Event):
    """Capture is over, and replays may begin."""


@dataclass(frozen=True)
class Dispatched(Event):
    """A pass over `batch`, which describes the requests themselves, replayed `key` or ran eagerly."""

    batch: GraphKey
    key: GraphKey | None


@dataclass(frozen=True)
class Replayed(Event):
    """How often a graph was replayed in the whole run. The graph itself counts, and not the code that chose it."""

    key: GraphKey
    count: int


@dataclass(frozen=True)
class Forward(Event):
    """A model ran a batch of this many rows."""

    model: Literal["target", "draft"]
    rows: int
    warmup: bool


@dataclass(frozen=True)
class DummyPass(Event):
    """A replica ran a pass over one padding request, because another replica had work."""

    kind: Literal["prefill", "decode"]


@dataclass(frozen=True)
class Collective(Event):
    """A rank went to meet the ranks of `group`."""

    group: tuple[int, ...]
    name: str
    replayed: bool


@dataclass(frozen=True)
class Advanced(Event):
    """What one of several ranks holds on its device after verifying a request."""

    request: str
    accept_length: int
    length: int


E = TypeVar("E", bound=Event)


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)

    def of(self, kind: type[E]) -> Iterator[E]:
        return (event for event in self.events if isinstance(event, kind))
