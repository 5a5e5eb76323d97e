"""What an engine is asked for, and what it answers."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from specparity.engine.constraints import Automaton
from specparity.engine.errors import insist

Tokens = tuple[int, ...]
FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: repetition, frequency and presence penalties, constraint, temperature, top-k, top-p.

    The repetition penalty counts the prompt and the output, the other two the output alone.
    Ties go to the lowest token id.
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    draws: tuple[tuple[float, float], ...] = ()
    """Scripted uniform draws for the first output tokens: one to accept a draft, one to sample a token."""

    def __post_init__(self) -> None:
        for name in ("temperature", "repetition_penalty", "frequency_penalty", "presence_penalty"):
            insist(math.isfinite(getattr(self, name)), f"{name}={getattr(self, name)} is not a finite number")
        insist(self.temperature >= 0, f"temperature={self.temperature} is negative")
        insist(self.top_k is None or self.top_k >= 1, f"top_k={self.top_k} keeps no token")
        insist(0 < self.top_p <= 1, f"top_p={self.top_p} is outside (0, 1]")
        insist(self.repetition_penalty > 0, f"repetition_penalty={self.repetition_penalty} is not positive")
        insist(all(0 <= draw < 1 for pair in self.draws for draw in pair), "scripted draws must lie in [0, 1)")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def repeatable(self) -> bool:
        return self.greedy or self.seed is not None

    @property
    def penalized(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Tokens
    max_new_tokens: int
    adapter: str | None = None
    """The name under which the scenario loaded a LoRA adapter."""
    sampling: Sampling = Sampling()
    ignore_eos: bool = False
    stop_tokens: Tokens = ()
    stop_strings: tuple[str, ...] = ()
    logprobs: int | None = None
    """Return each token's logprob, and this many of the most likely tokens."""
    prompt_logprobs: bool = False
    constraint: Automaton | None = None
    conversation: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    """An outside engine's own generation options, as names with JSON values."""

    def __post_init__(self) -> None:
        insist(self.prompt, f"request {self.id!r} has an empty prompt")
        insist(self.max_new_tokens >= 1, f"request {self.id!r} has max_new_tokens={self.max_new_tokens}")
        insist(all(self.stop_strings), f"request {self.id!r} has an empty stop string")
        insist((self.logprobs or 0) >= 0, f"request {self.id!r} has logprobs={self.logprobs}")


@dataclass(frozen=True)
class Acceptance:
    """What an engine says about a request's speculation; None where it does not say.

    Prefill gives the first token and is no step, the bonus token is not counted, and a stop clips nothing.
    """

    accepted: int
    drafted: int | None = None
    per_step: tuple[int, ...] | None = None
    histogram: tuple[int, ...] | None = None
    """`histogram[n]` steps accepted n drafts."""

    @property
    def steps_by_count(self) -> Counter[int] | None:
        """How many steps accepted each number of drafts, from whichever figure the engine gives."""
        if self.per_step is not None:
            return Counter(self.per_step)
        return None if self.histogram is None else +Counter(dict(enumerate(self.histogram)))


@dataclass(frozen=True)
class Output:
    """None stands for what was not asked for, or what the engine does not show."""

    tokens: Tokens
    """Ends with the EOS, the stop token, or the token that completed a stop string."""
    finish_reason: FinishReason
    text: str | None = None
    """Without special tokens, and cut before a stop string."""
    logprobs: tuple[float | None, ...] | None = None
    """The model's own, before penalties, constraint and temperature."""
    top_logprobs: tuple[tuple[tuple[int, float], ...], ...] | None = None
    prompt_logprobs: tuple[float, ...] | None = None
    """One for each prompt token after the first."""
    cached_tokens: int | None = None
    acceptance: Acceptance | None = None
    routing: tuple[Tokens, ...] | None = None
    """For each token that the target read: its experts, then the positions that the indexer chose."""
    reproduce: str | None = None
    """A command that sends this request to an outside engine without specparity."""
