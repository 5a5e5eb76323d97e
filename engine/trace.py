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
"""The pass that a graph holds: plain decoding, drafting, verifying, or the drafter reading the accepted tokens."""
Ending = Literal["finished", "aborted", "preempted"]
"""Why a request gave its pages back."""
EvictionCause = Literal["pressure", "asked", "superseded"]
"""The pool was full, an `Evict` asked for it, or a later turn of a conversation replaced the block."""


@dataclass(frozen=True)
class DraftTree:
    """One request's drafts in one step. Node 0 is the root, the last committed token. A chain has one branch."""

    tokens: Tokens
    """Each node's token."""
    parents: tuple[int, ...]
    """Each node's parent, which comes before it. -1 for the root."""
    scores: tuple[float, ...]
    """The drafter's log probability of each node's path. Zero where the drafter has none."""
    expanded: tuple[Tokens, ...] = ()
    """The paths below the root whose children the drafter scored, kept or not."""

    @property
    def paths(self) -> tuple[Tokens, ...]:
        """Each node as the tokens that lead to it from the root. Trees are compared by these, in any order."""
        paths: list[Tokens] = [()]
        for token, parent in zip(self.tokens[1:], self.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        return tuple(paths)


@dataclass(frozen=True)
class Event:
    """The base of all trace events."""

    step: int
    """The engine step that it belongs to. Step 0 is start-up."""


@dataclass(frozen=True)
class Admitted(Event):
    """The scheduler gave a request its pages, on arrival or after a preemption."""

    request: str
    """The request's id."""
    known: int
    """Its tokens so far: the prompt, and after a preemption the output too."""
    hit: int
    """How many of those came from the prefix cache."""


@dataclass(frozen=True)
class Launched(Event):
    """The host sent a step's batch to the device."""

    prefills: tuple[tuple[str, int, int], ...]
    """The request's id, the start and the end of each prefill chunk."""
    decodes: tuple[str, ...]
    """The ids of the requests that decode."""


@dataclass(frozen=True)
class Settled(Event):
    """The host has processed a step's results. Under overlap this comes after the next step's launch."""


@dataclass(frozen=True)
class Prefilled(Event):
    """The target read one chunk of a request."""

    request: str
    """The request's id."""
    start: int
    """The chunk's first position."""
    end: int
    """The position after its last."""
    logits: Array
    """[vocab]: the target's logits after position `end - 1`."""


@dataclass(frozen=True)
class Decoded(Event):
    """One request's part of a decoding step. Without speculation the tree is its root alone."""

    request: str
    """The request's id."""
    root: int
    """The position of the tree's root, counted from the start of the prompt."""
    tree: DraftTree
    """What the drafter proposed."""
    path: tuple[int, ...]
    """The accepted nodes, from the root down."""
    tokens: Tokens
    """The accepted drafts and the bonus token, before any stop cuts them."""
    logits: Array
    """[len(tokens), vocab]: the row that each token was chosen from."""
    finite: Mapping[str, tuple[bool, ...]]
    """For each pass, whether each row that it computed for this request is finite."""
    state: Array | None = None
    """From a probe: [recurrent layers, heads, value size, key size], the states after the accepted path."""


@dataclass(frozen=True)
class Released(Event):
    """A request gave its pages back."""

    request: str
    """The request's id."""
    reason: Ending
    """A request that was preempted is admitted again later."""
    kv: Mapping[str, Array]
    """For `target` and `draft`: [layers, 2, positions, kv_heads, head_dim] of the request's committed positions."""
    routing: tuple[Tokens, ...] | None
    """A routed target's choices at the same positions, as in `Output.routing`."""


@dataclass(frozen=True)
class Published(Event):
    """A page entered a prefix cache, so other requests may now reuse it."""

    cache: CacheName
    """The cache that it entered."""
    page: int
    """The page's number in that cache."""
    request: str
    """The id of the request that wrote it."""
    end: int
    """The position in that request at which the page ends."""


@dataclass(frozen=True)
class Evicted(Event):
    """A page left a prefix cache."""

    cache: CacheName
    """The cache that it left."""
    page: int
    """The page's number in that cache."""
    cause: EvictionCause
    """Why it left."""


@dataclass(frozen=True)
class Pages(Event):
    """A snapshot of who owns each page of one cache."""

    cache: CacheName
    """The cache that is described."""
    total: int
    """Its pages are numbered from 1 to this."""
    free: tuple[int, ...]
    """Pages that hold nothing."""
    idle: tuple[int, ...]
    """Pages in the prefix cache that no request holds, and which can be evicted."""
    held: Mapping[str, tuple[int, ...]]
    """Each running request's pages, by its id."""


@dataclass(frozen=True)
class GraphKey:
    """What tells one captured graph from another."""

    kind: GraphKind
    """The pass."""
    size: int
    """The batch size, in requests."""
    lora: bool
    """Whether LoRA adapters are applied."""


@dataclass(frozen=True)
class Captured(Event):
    """A graph was captured."""

    key: GraphKey
    """Which graph."""


@dataclass(frozen=True)
class Sealed(Event):
    """Capture is over, and replays may begin."""


@dataclass(frozen=True)
class Dispatched(Event):
    """The engine chose how to run a pass: by replaying a graph, or eagerly."""

    batch: GraphKey
    """The pass as it is, without padding."""
    key: GraphKey | None
    """The graph that was chosen. None is eager execution."""


@dataclass(frozen=True)
class Replayed(Event):
    """A graph's replays in the whole run, counted by the graph itself, so that `Dispatched` can be verified."""

    key: GraphKey
    """Which graph."""
    count: int
    """How often it was replayed."""


@dataclass(frozen=True)
class Forward(Event):
    """A model ran one forward pass."""

    model: Literal["target", "draft"]
    """Which model."""
    rows: int
    """The tokens in the batch."""
    warmup: bool
    """Whether the pass was part of warm-up."""


@dataclass(frozen=True)
class DummyPass(Event):
    """A data-parallel replica ran a pass over one padding request, because another replica had work."""

    kind: Literal["prefill", "decode"]
    """The pass that it had to join."""


@dataclass(frozen=True)
class Collective(Event):
    """A rank entered a collective operation."""

    group: tuple[int, ...]
    """The ranks that take part."""
    name: str
    """The operation."""
    replayed: bool
    """Whether it ran inside a graph's replay."""


@dataclass(frozen=True)
class Advanced(Event):
    """What one of several ranks holds on its device after verifying a request. All ranks must agree on it."""

    request: str
    """The request's id."""
    accept_length: int
    """The drafts that the step accepted, as this rank has it."""
    length: int
    """The request's length after the step, as this rank has it."""


E = TypeVar("E", bound=Event)


@dataclass
class Trace:
    """Everything that the reference engine did in one run."""

    events: list[Event] = field(default_factory=list)
    """In the order in which the host learned of them."""

    def of(self, kind: type[E]) -> Iterator[E]:
        """The events of one type, as in `trace.of(Decoded)`."""
        return (event for event in self.events if isinstance(event, kind))
