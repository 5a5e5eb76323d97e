"""What an engine is asked for, and what it answers."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from specparity.engine.constraints import Automaton
from specparity.engine.errors import insist

Tokens = tuple[int, ...]
FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Parameter:
    """What the harness knows about an optional field of a request. All its lists of such fields derive from this."""

    words: str
    """Its name in a narrowed failure. Fields with the same words are switched off together."""
    feature: str | None = None
    """The `Feature` that an engine needs for it."""
    shapes_logits: bool = False
    only_when_sampling: bool = False
    tries: tuple[Any, ...] = ()
    """The values that `explore` draws."""


def _penalty(*tries: float) -> dict[str, Parameter]:
    return _is("a penalty", "penalties", shapes_logits=True, tries=tries)


def _of_samples(feature: str, *tries: Any) -> dict[str, Parameter]:
    return _is("sampling", feature, only_when_sampling=True, tries=tries)


def _is(*args: Any, **keywords: Any) -> dict[str, Parameter]:
    return {"parameter": Parameter(*args, **keywords)}


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: repetition, frequency and presence penalties, constraint, temperature, top-k, top-p.

    The repetition penalty counts the prompt and the output, the other two the output alone.
    Ties go to the lowest token id.
    """

    temperature: float = field(default=0.0, metadata=_is("sampling", "sampling", tries=(1.0, 0.6, 2.0, 0.01)))
    top_k: int | None = field(default=None, metadata=_of_samples("sampling", None, 1, 3, 20, 1000))
    top_p: float = field(default=1.0, metadata=_of_samples("sampling", 1.0, 1.0, 0.9, 0.3))
    repetition_penalty: float = field(default=1.0, metadata=_penalty(1.0, 1.5, 0.7))
    frequency_penalty: float = field(default=0.0, metadata=_penalty(0.0, 1.5, -1.5))
    presence_penalty: float = field(default=0.0, metadata=_penalty(0.0, 1.0, -1.5))
    seed: int | None = field(default=None, metadata=_of_samples("seed", 0, 1, 2, 3, -1, 1 << 40))
    draws: tuple[tuple[float, float], ...] = field(default=(), metadata=_of_samples("scripted_draws"))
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
    ignore_eos: bool = field(default=False, metadata=_is("ignore_eos"))
    stop_tokens: Tokens = field(default=(), metadata=_is("a stop token", "stop_tokens"))
    stop_strings: tuple[str, ...] = field(default=(), metadata=_is("a stop string", "stop_strings"))
    logprobs: int | None = field(default=None, metadata=_is("logprobs", "logprobs"))
    """Return each token's logprob, and this many of the most likely tokens."""
    prompt_logprobs: bool = field(default=False, metadata=_is("prompt logprobs", "prompt_logprobs"))
    constraint: Automaton | None = field(default=None, metadata=_is("a constraint", "constraints", shapes_logits=True))
    conversation: str | None = field(default=None, metadata=_is("a conversation"))
    options: tuple[tuple[str, str], ...] = field(default=(), metadata=_is("an option", shapes_logits=True))
    """An outside engine's own generation options, as names with JSON values."""

    def __post_init__(self) -> None:
        insist(self.prompt, f"request {self.id!r} has an empty prompt")
        insist(self.max_new_tokens >= 1, f"request {self.id!r} has max_new_tokens={self.max_new_tokens}")
        insist(all(self.stop_strings), f"request {self.id!r} has an empty stop string")
        insist((self.logprobs or 0) >= 0, f"request {self.id!r} has logprobs={self.logprobs}")


_FIELDS: dict[str, Any] = {one.name: one for record in (Sampling, Request) for one in fields(record) if one.metadata}
PARAMETERS: dict[str, Parameter] = {name: one.metadata["parameter"] for name, one in _FIELDS.items()}
SHAPING = tuple(name for name, parameter in PARAMETERS.items() if parameter.shapes_logits)


def parameters_set(request: Request, names: Iterable[str] = PARAMETERS) -> dict[str, Any]:
    """Those of the named parameters that are not at their default, with their values."""
    values = {name: getattr(request.sampling if hasattr(Sampling, name) else request, name) for name in names}
    return {name: value for name, value in values.items() if value != _FIELDS[name].default}


def without(request: Request, names: Collection[str]) -> Request:
    """The request with these parameters at their default."""
    own, of_sampling = (
        {name: _FIELDS[name].default for name in names if hasattr(record, name)} for record in (Request, Sampling)
    )
    return replace(request, sampling=replace(request.sampling, **of_sampling), **own)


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
