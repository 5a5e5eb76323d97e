"""The tokens that acceptance is counted on."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from specparity.engine.errors import insist
from specparity.engine.requests import Acceptance, Tokens
from specparity.harness.oracle import DraftOracle, Oracle

SCHEMA = 1
STREAMED_TOKENS = 1 << 14
"""The target's layers are loaded once for about this many given tokens."""


@dataclass(frozen=True)
class Continuation:
    prompt: Tokens
    output: Tokens
    lookahead: Tokens = ()
    """What the target would say next. Engines do not clip their last step, so its count depends on this."""
    reported: Acceptance | None = None
    """An engine's own counts."""
    place: str = ""
    origin: str = ""
    """What generated the tokens."""
    adapter: str | None = None
    uncounted: int = 0
    """How many output tokens after the first may have come from no counted step, as after a preemption."""

    def __post_init__(self) -> None:
        if self.reported and (steps := self.reported.per_step) is not None:
            emitted, length = 1 + sum(steps) + len(steps), len(self.output)
            insist(
                emitted + self.uncounted >= length
                and (not steps or (min(steps) >= 0 and emitted - steps[-1] - 1 < length)),
                f"{self.place}: the accepted drafts of its steps make {emitted} tokens, but its output has {length}; "
                "count neither the prefill as a step nor the bonus tokens as accepted",
            )

    @property
    def following(self) -> Tokens:
        return self.output + self.lookahead

    @property
    def tokens(self) -> Tokens:
        return self.prompt + self.following

    def as_line(self) -> str:
        ids = {"input_ids": self.prompt, "output_ids": self.output, "lookahead_ids": self.lookahead}
        return json.dumps({"schema": SCHEMA, **ids}) + "\n"


def streamed(oracle: Oracle, drafter: DraftOracle, given: Iterable[Continuation]) -> Iterator[Continuation]:
    """Yields each continuation once the target has read it, one layer at a time."""
    for group in _groups(given):
        oracle.target.stream([one.tokens[:-1] for one in group], drafter.drafter.taps if drafter.drafter else ())
        yield from group


def _groups(given: Iterable[Continuation]) -> list[list[Continuation]]:
    groups: list[list[Continuation]] = []
    room = 0
    for one in given:
        if len(one.tokens) > room:
            groups.append([])
            room = STREAMED_TOKENS
        groups[-1].append(one)
        room -= len(one.tokens)
    return groups
