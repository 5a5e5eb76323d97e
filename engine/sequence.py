"""A request's life on the host."""

from dataclasses import dataclass, field

from torch import Tensor

from specparity.engine.model.lora import LoraAdapter
from specparity.engine.requests import FinishReason, Request
from specparity.engine.runtime import Download


@dataclass(eq=False)
class Sequence:
    """What is settled of a request. It outlives preemptions."""

    request: Request
    adapter: LoraAdapter | None
    seed: int
    limit: int
    """The most tokens that it may reach, prompt included."""
    tokens: list[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int | None = None
    accept_lengths: list[int] = field(default_factory=list)
    drafted: int = 0
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[tuple[tuple[int, float], ...]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    routing: Download[Tensor] | None = None
    took_its_turn: bool = False
    """It has once become its conversation's latest turn."""

    @property
    def output(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    @property
    def prefill_end(self) -> int:
        """A resumed request already has its root, so it recomputes what lies before that and emits nothing."""
        return max(len(self.request.prompt), len(self.tokens) - 1)


@dataclass(eq=False)
class Lease:
    """One stay of a sequence in a seat. Results that arrive after it has ended are dropped."""

    sequence: Sequence
    seat: int
    adapter_slot: int
    prefill_end: int
    prefilled: int
    """How far prefill has been launched."""
    settled: int
    """Positions whose KV is known to belong to committed tokens."""
    steps_in_flight: int = 0
    tokens_in_flight: int = 0
    """The least that those steps will emit."""
    live: bool = True

    @property
    def request(self) -> Request:
        return self.sequence.request

    @property
    def decoding(self) -> bool:
        return self.prefilled == self.prefill_end


@dataclass(frozen=True)
class Chunk:
    lease: Lease
    start: int
    end: int
    emits: bool
    """It ends a prompt, and so gives the first token."""


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    decodes: list[Lease] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.chunks or self.decodes)
