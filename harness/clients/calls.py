"""What passes between the harness and a client, and scoring given tokens through such calls alone."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specparity.engine.requests import SHAPING, Output, Request, Sampling, parameters_set, without
from specparity.harness.core.features import EngineInfo
from specparity.harness.core.verdicts import EngineError, NotExercised, Unsupported

Row = tuple[tuple[int, float], ...]
"""The likeliest tokens at one position, as (token id, logprob) pairs."""
LOOKAHEAD = 16
"""The tokens that a scoring request generates at first. Their rows count while they equal the given tokens."""
EXACT_PRECISIONS = ("float64", "float32")


class Refused(EngineError):
    """The engine rejected one request and is still running, as with HTTP 400."""


class Stalled(EngineError):
    """The engine did not answer in time."""


def fresh_cache() -> str:
    """A cache key that no earlier call has had, in this run or another."""
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Call:
    """One request, as a client gets it."""

    request: Request
    """What to generate. If it sets a field that `Client.generate` never reads, the case does not pass."""
    adapter: str | None = None
    """The LoRA adapter to apply, one of `EngineInfo.adapters`. None is the base model."""
    cache: str | None = None
    """Like vLLM's `cache_salt`: reuse prefixes only from calls with the same key. None must reuse nothing."""
    id: str | None = None
    """Set when the run is traced. Send it as the request's id, so that the trace can name the request by it."""

    @property
    def shaped(self) -> bool:
        """Whether a penalty, a constraint or an option of the request changes the model's logits."""
        return bool(parameters_set(self.request, SHAPING))

    def asking(self, **changes: Any) -> "Call":
        """A copy with these fields of the request replaced."""
        return replace(self, request=replace(self.request, **changes))

    def unshaped(self) -> "Call":
        """A greedy copy without penalties, constraint and options."""
        return replace(self, request=without(replace(self.request, sampling=Sampling()), SHAPING))


Generate = Callable[[Call], Output]


def score_by_continuing(
    generate: Generate,
    call: Call,
    tokens: Sequence[int],
    positions: Sequence[int],
    depth: int,
    unlisted: Callable[[int], Row] | None = None,
) -> list[Row]:
    """Scores `tokens` from top logprobs: generates greedily from each position that has no row yet.

    Each request goes twice as far as the last one agreed, so an output that equals the baseline's costs one generation.
    `unlisted` scores a position for which the engine lists nothing.
    """
    rows: dict[int, Row] = {}
    wanted, agreed = set(positions), 0
    for start in positions:
        if start in rows:
            continue
        most = max(LOOKAHEAD, 2 * agreed) if call.request.sampling.greedy else 1
        length = next(n for n in range(1, most + 1) if n == most or start + n not in wanted)
        request = Request(call.request.id, (*call.request.prompt, *tokens[:start]), length, logprobs=depth)
        found = rows_along(generate(replace(call, request=request)), tokens[start:])
        if not (found or unlisted):
            raise Unsupported("the baseline gives no logprobs for one of the tokens, as for a piece of a character")
        rows.update(enumerate(found or [unlisted(start)] if unlisted else found, start))
        agreed = len(found)
    return [rows[position] for position in positions]


def rows_along(output: Output, tokens: Sequence[int]) -> list[Row]:
    """The output's top logprobs up to and including its first difference from `tokens`: these score `tokens` too."""
    rows = []
    for own, top, given in zip(output.tokens, output.top_logprobs or (), tokens, strict=False):
        if not top:
            break
        rows.append(top)
        if own != given:
            break
    return rows


def score_by_replaying(
    generate: Generate, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo
) -> list[Row]:
    """Scores `tokens` without logprobs: the only right token is the baseline's own for the same request."""
    request = call.request
    if not request.sampling.greedy:
        raise Unsupported("the baseline shows no logprobs for this request, so its samples cannot be judged")
    output = generate(call)
    differs = any(own != given for own, given in zip(output.tokens, tokens, strict=False))
    if differs and info.precision not in EXACT_PRECISIONS:
        doubt = f"the outputs differ, and without logprobs noise in {info.precision} cannot be told from a bug"
        raise Unsupported(doubt) if call.shaped else NotExercised(f"{doubt}; serve float32 and pass --precision")
    return [only_choice(output, position) for position in positions]


def only_choice(output: Output, position: int) -> Row:
    """A row that allows only the output's token at this position, or its last token past its end."""
    return ((output.tokens[min(position, len(output.tokens) - 1)], 0.0),)
