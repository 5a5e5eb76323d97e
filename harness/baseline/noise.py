"""Control runs: how far the baseline's scores move when nothing changes but the shape of the work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from specparity.engine.requests import Acceptance, Request, Tokens
from specparity.harness.baseline.scorer import score_changes
from specparity.harness.clients.calls import Call, Row, fresh_cache, rows_along
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.threads import results, started
from specparity.harness.core.tolerance import FLOORS, Tolerance, floor_between_kernels
from specparity.harness.core.verdicts import NotExercised, Unsupported

PIECE = 4
"""Tokens fed at once by the control that imitates a verify pass."""
TOP_COMPARED = 4
"""How many of the likeliest tokens are compared."""
HEADROOM = 3
"""Limits are this many times the controls' worst error, as a run judges far more tokens, up to this many floors."""
MOST_MEAN = 1.5
"""The largest mean noise that a precision explains, in units of `Floor.scale`. Correct engines stay below 0.5."""


@dataclass(frozen=True)
class ScoredOutput:
    """One greedy request that ran alone, with the baseline's top logprobs at each token of its output."""

    request: Request
    tokens: Tokens
    rows: tuple[Row, ...]
    acceptance: Acceptance | None
    cold_rows: tuple[Row, ...] = ()
    """The same rows scored again from a cold cache. A recording stores them, as its engine will be gone."""

    @property
    def accepted(self) -> int | None:
        return None if self.acceptance is None else self.acceptance.accepted

    @property
    def call(self) -> Call:
        return Call(self.request)


@dataclass(frozen=True)
class Noise:
    worst: float = 0.0
    """The largest change in the margin between the two best tokens."""
    mean: float = 0.0
    """The mean change in that margin, in the noisiest control."""
    worst_logprob: float = 0.0
    positions: int = 0

    def tolerance(self, precision: str, *, other_kernels: bool = False) -> Tolerance:
        floor = floor_between_kernels(precision) if other_kernels else FLOORS[precision]
        regret = max(floor.error, HEADROOM * min(self.worst, floor.error))
        logprob = max(2 * floor.error, HEADROOM * min(self.worst_logprob, 2 * floor.error), regret)
        return Tolerance(logprob, regret, max(floor.scale, 2 * self.mean))

    def refuse_beyond(self, precision: str) -> None:
        """Refuses a baseline that is noisier than its precision explains, as its limits would excuse wrong tokens."""
        if self.mean > (most := MOST_MEAN * FLOORS[precision].scale):
            raise NotExercised(
                f"the baseline is too noisy to judge: its margins move by {self.mean:.2g} on average, and {precision} "
                f"explains {most:.2g}; mend the baseline, or give --precision if it computes in a coarser format"
            )


def noise_between(*controls: Iterable[tuple[Row, Row]]) -> Noise:
    """The noise in these control runs. Each is a list of pairs of rows for the same position."""
    noise = Noise()
    for pairs in controls:
        margins, logprobs = [], [0.0]
        for first, second in pairs:
            changes = score_changes(first, second, TOP_COMPARED)
            margins.append(abs(changes[0] - changes[1]) if len(changes) > 1 else 0.0)
            logprobs += map(abs, changes)
        noise = Noise(
            max(noise.worst, *margins, 0),
            max(noise.mean, fmean(margins or [0])),
            max(noise.worst_logprob, *logprobs),
            noise.positions + len(margins),
        )
    return noise


def measure_noise(checked: CheckedClient, scored_outputs: Sequence[ScoredOutput]) -> Noise:
    in_pieces = [pair for scored in scored_outputs for pair in _in_pieces(checked, scored)]
    return noise_between(in_pieces, _at_once(checked, scored_outputs) if checked.client.concurrent else ())


def _at_once(checked: CheckedClient, scored_outputs: Sequence[ScoredOutput]) -> Iterator[tuple[Row, Row]]:
    def again(scored: ScoredOutput) -> list[Row]:
        with suppress(Unsupported):
            return rows_along(
                checked.generate(scored.call.asking(logprobs=min(checked.client.depth, 20))), scored.tokens
            )
        return []

    for scored, rows in zip(
        scored_outputs, results([started(partial(again, scored)) for scored in scored_outputs]), strict=True
    ):
        yield from zip(scored.rows, rows, strict=False)


def _in_pieces(checked: CheckedClient, scored: ScoredOutput) -> list[tuple[Row, Row]]:
    """Feed the prompt and the output back in small pieces. Without a prefix cache, each is one long prompt."""
    prompt = scored.request.prompt
    lead = prompt[1:] if checked.client.real_tokens else ()
    call = replace(scored.call.asking(prompt=prompt[: len(prompt) - len(lead)]), cache=fresh_cache())
    inside_prompt = range(0, len(lead), max(2 * PIECE, len(lead) // 8))
    every = PIECE if checked.client.concurrent else 1
    positions = [*inside_prompt, *range(len(lead), len(lead) + len(scored.tokens), every)]
    with suppress(Unsupported):  # an output that cannot be fed back measures nothing, and the floor holds all the same
        rows = checked.score(call, lead + scored.tokens, positions)
        return list(zip(scored.rows[::every], rows[len(inside_prompt) :], strict=True))
    return []
