"""What passes between the harness and a client, and scoring given tokens through such calls alone."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from specparity.engine.requests import SHAPING, Output, Request, Sampling, parameters_set, without
from specparity.harness.core.features import EngineInfo
from specparity.harness.core.verdicts import EngineError, NotExercised, Unsupported

Row = tuple[tuple[int, float], ...]
"""The likeliest tokens at one position: their ids, with their logprobs."""


class Refused(EngineError):
    """The engine rejected one request and lives on."""


class Stalled(EngineError):
    """The engine did not answer in time."""


def fresh_cache() -> str:
    """A cache key that no earlier call has had, in this run or another."""
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Call:
    request: Request
    adapter: str | None = None
    """One of `EngineInfo.adapters`. None is the base model."""
    cache: str | None = None
    """A request may reuse the prefixes of earlier calls with the same key, and of no others. None reuses nothing."""

    @property
    def shaped(self) -> bool:
        """Whether the request changes the model's own scores."""
        return bool(parameters_set(self.request, SHAPING))

    def asking(self, **changes: Any) -> "Call":
        return replace(self, request=replace(self.request, **changes))

    def unshaped(self) -> "Call":
        return replace(self, request=without(replace(self.request, sampling=Sampling()), SHAPING))


LOOKAHEAD = 16
"""The most tokens generated in the hope that they equal the given ones."""
EXACT_PRECISIONS = ("float64", "float32")

Generate = Callable[[Call], Output]


def score_by_continuing(
    generate: Generate, call: Call, tokens: Sequence[int], positions: Sequence[int], depth: int
) -> list[Row]:
    """Generate greedily from the first unscored position. The rows hold up to and including the first difference."""
    rows: dict[int, Row] = {}
    wanted = set(positions)
    for start in positions:
        if start in rows:
            continue
        most = LOOKAHEAD if call.request.sampling.greedy else 1
        length = next(n for n in range(1, most + 1) if n == most or start + n not in wanted)
        request = Request(call.request.id, (*call.request.prompt, *tokens[:start]), length, logprobs=depth)
        output = generate(replace(call, request=request))
        rows.update(enumerate(rows_along(output, tokens[start:]), start))
        if start not in rows:
            raise Unsupported("the baseline gives no logprobs for one of the tokens, as for a piece of a character")
    return [rows[position] for position in positions]


def rows_along(output: Output, tokens: Sequence[int]) -> list[Row]:
    """The rows of an output that also hold for `tokens`."""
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
    """Without scores, the only right token is the one that the baseline gives for the same request."""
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
    """Past the output's end, its last token stays the only right one."""
    return ((output.tokens[min(position, len(output.tokens) - 1)], 0.0),)
