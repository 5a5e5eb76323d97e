"""What an engine is asked for, and what it answers."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, islice
from typing import Any, Literal

from specparity.engine.constraints import Automaton
from specparity.engine.errors import insist

Tokens = tuple[int, ...]
"""Token ids."""
FinishReason = Literal["stop", "length", "abort"]
"""Why an output ended: at an EOS, a stop token or a stop string; at its length limit; or by an abort."""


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
    """How a request's tokens are chosen. The default is greedy.

    The rules apply in this order: repetition, frequency and presence penalties, constraint, temperature, top-k, top-p.
    Ties go to the lowest token id.
    """

    temperature: float = field(default=0.0, metadata=_is("sampling", "sampling", tries=(1.0, 0.6, 2.0, 0.01)))
    """Divides the logits. 0 is greedy, and then `top_k`, `top_p` and `seed` have no effect."""
    top_k: int | None = field(default=None, metadata=_of_samples("sampling", None, 1, 3, 20, 1000))
    """Sample among this many of the likeliest tokens. None keeps all."""
    top_p: float = field(default=1.0, metadata=_of_samples("sampling", 1.0, 1.0, 0.9, 0.3))
    """Sample among the fewest likeliest tokens whose probabilities add up to this."""
    repetition_penalty: float = field(default=1.0, metadata=_penalty(1.0, 1.5, 0.7))
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the output."""
    frequency_penalty: float = field(default=0.0, metadata=_penalty(0.0, 1.5, -1.5))
    """Subtracted from a token's logit once for each time that it occurs in the output."""
    presence_penalty: float = field(default=0.0, metadata=_penalty(0.0, 1.0, -1.5))
    """Subtracted from a token's logit if it occurs in the output."""
    seed: int | None = field(default=None, metadata=_of_samples("seed", 0, 1, 2, 3, -1, 1 << 40))
    """Makes the sample repeat. None draws afresh."""
    draws: tuple[tuple[float, float], ...] = field(default=(), metadata=_of_samples("scripted_draws"))
    """Random numbers in [0, 1) for the first output tokens: one to accept a draft, and one to sample a token."""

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
        """Whether the temperature is 0."""
        return self.temperature == 0

    @property
    def repeatable(self) -> bool:
        """Whether the same request gives the same output again: it is greedy or seeded."""
        return self.greedy or self.seed is not None

    @property
    def penalized(self) -> bool:
        """Whether any penalty is set."""
        return any(getattr(self, name) != _FIELDS[name].default for name in _PENALTIES)


@dataclass(frozen=True)
class Request:
    """One prompt, and how to continue it."""

    id: str
    """Unique in its scenario. Outputs and findings name the request by it."""
    prompt: Tokens
    """Token ids, to be sent as they are: a BOS and any chat template have been applied."""
    max_new_tokens: int
    """The most output tokens. An output that reaches it ends with the reason `length`."""
    adapter: str | None = None
    """The name under which the scenario loaded a LoRA adapter. A client reads `Call.adapter` instead."""
    sampling: Sampling = Sampling()
    """Temperature, penalties and seed."""
    ignore_eos: bool = field(default=False, metadata=_is("ignore_eos"))
    """Do not stop at an EOS. Stop tokens and stop strings still apply."""
    stop_tokens: Tokens = field(default=(), metadata=_is("a stop token", "stop_tokens"))
    """The output ends with the first of these tokens that it reaches."""
    stop_strings: tuple[str, ...] = field(default=(), metadata=_is("a stop string", "stop_strings"))
    """The output ends with the token that completes one of these in its text."""
    logprobs: int | None = field(default=None, metadata=_is("logprobs", "logprobs"))
    """Return each token's logprob, and this many of the likeliest tokens. 0 asks for the former alone."""
    prompt_logprobs: bool = field(default=False, metadata=_is("prompt logprobs", "prompt_logprobs"))
    """Return the logprob of each prompt token after the first."""
    constraint: Automaton | None = field(default=None, metadata=_is("a constraint", "constraints", shapes_logits=True))
    """A grammar that says which tokens may come next, as in structured output."""
    conversation: str | None = field(default=None, metadata=_is("a conversation"))
    """Marks the turns of one chat, for the reference engine's `per_conversation` commit policy."""
    options: tuple[tuple[str, str], ...] = field(default=(), metadata=_is("an option", shapes_logits=True))
    """The engine's own generation options from `EngineInfo.options`, as names with JSON values."""

    def __post_init__(self) -> None:
        insist(self.prompt, f"request {self.id!r} has an empty prompt")
        insist(self.max_new_tokens >= 1, f"request {self.id!r} has max_new_tokens={self.max_new_tokens}")
        insist(all(self.stop_strings), f"request {self.id!r} has an empty stop string")
        insist((self.logprobs or 0) >= 0, f"request {self.id!r} has logprobs={self.logprobs}")


_FIELDS: dict[str, Any] = {one.name: one for record in (Sampling, Request) for one in fields(record) if one.metadata}
PARAMETERS: dict[str, Parameter] = {name: one.metadata["parameter"] for name, one in _FIELDS.items()}
_PENALTIES = tuple(name for name, parameter in PARAMETERS.items() if parameter.feature == "penalties")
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
    """What an engine reports about one request's speculation. None stands for a figure that it does not give.

    A step is one verify pass. Prefill gives the first token and is no step, and the bonus token is no accepted draft. A
    last step counts all the drafts that it accepted, even those that a stop cut off. So steps that commit 3, 1 and 2
    tokens have `per_step=(2, 0, 1)`, `histogram=(1, 1, 1)` and `accepted=3`. An engine that counts otherwise says so in
    `EngineInfo`.
    """

    accepted: int
    """Draft tokens that were accepted, over all steps. 0 without speculation."""
    drafted: int | None = None
    """Draft tokens that were proposed, over all steps. A tree's root is not one."""
    per_step: tuple[int, ...] | None = None
    """The accepted drafts of each step, in order. It allows the sharpest comparison with the oracle."""
    histogram: tuple[int, ...] | None = None
    """`histogram[n]` steps accepted n drafts. For an engine that does not give `per_step`."""

    @property
    def steps_by_count(self) -> Counter[int] | None:
        """How many steps accepted each number of drafts, from whichever figure the engine gives."""
        if self.per_step is not None:
            return Counter(self.per_step)
        return None if self.histogram is None else +Counter(dict(enumerate(self.histogram)))


@dataclass(frozen=True)
class Output:
    """An engine's answer to one request. None stands for what was not asked for, or what the engine does not show."""

    tokens: Tokens
    """The new tokens only. After a stop, the last is the EOS, the stop token or the one that ended a stop string."""
    finish_reason: FinishReason
    """Why it ended. A stop at the very last token allowed is `stop`, and not `length`."""
    text: str | None = None
    """The decoded tokens, without special tokens, and cut before a stop string."""
    logprobs: tuple[float | None, ...] | None = None
    """One for each token, from the model's own logits: before penalties, constraint and temperature."""
    top_logprobs: tuple[tuple[tuple[int, float], ...], ...] | None = None
    """For each token, the `Request.logprobs` likeliest tokens in its place as (id, logprob), best first."""
    prompt_logprobs: tuple[float, ...] | None = None
    """One for each prompt token after the first."""
    cached_tokens: int | None = None
    """How many prompt tokens came from the prefix cache."""
    acceptance: Acceptance | None = None
    """The counts of accepted drafts."""
    routing: tuple[Tokens, ...] | None = None
    """For each token that a routed target read: its experts, then the positions that its sparse attention chose."""
    reproduce: str | None = None
    """A shell command that sends this request without specparity, such as a `curl` line. Failures print it."""


def prefix_keys(prompt: Tokens, tokens: Tokens) -> list[int]:
    """A hash of all that comes before each of `tokens`. The prefixes themselves would take quadratic memory."""
    keys = accumulate(prompt + tokens[:-1], lambda before, token: hash((before, token)), initial=0)
    return list(islice(keys, len(prompt), len(prompt) + len(tokens)))
