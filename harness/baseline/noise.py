"""Control runs: how far the baseline's scores move when nothing changes but the shape of the work."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from specparity.engine.requests import Acceptance, Request, Tokens
from specparity.harness.baseline.scorer import score_changes
from specparity.harness.clients.calls import Call, Row, fresh_cache, rows_along
from specparity.harness.clients.checked import Guard
from specparity.harness.clients.threads import results, started
from specparity.harness.core.tolerance import FLOORS, Tolerance, floor_between_kernels
from specparity.harness.core.verdicts import NotExercised, Unsupported

PIECE = 4
"""Tokens fed at once by the control that imitates a verify pass."""
RIVALS = 4
"""How many of the likeliest tokens are compared."""
HEADROOM = 3
"""A run judges far more tokens than the controls do, so its worst error is larger. One bad position widens a limit
only as far as this many floors."""
MOST_MEAN = 1.5
"""The largest mean noise that a precision explains, in its floor's scales. Correct engines stay below half a scale."""


@dataclass(frozen=True)
class Take:
    """One greedy request, made alone, with the reference's scores along its output."""

    request: Request
    tokens: Tokens
    rows: tuple[Row, ...]
    acceptance: Acceptance | None
    cold_rows: tuple[Row, ...] = ()
    """The second readings, which a recording takes while its engine is still there."""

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
        """Limits that followed such a baseline would excuse wrong tokens."""
        if self.mean > (most := MOST_MEAN * FLOORS[precision].scale):
            raise NotExercised(
                f"the baseline is too noisy to judge: its margins move by {self.mean:.2g} on average, and {precision} "
                f"explains {most:.2g}; mend the baseline, or give --precision if it computes in a coarser format"
            )


def noise_between(*controls: Iterable[tuple[Row, Row]]) -> Noise:
    """Each control is pairs of rows for the same position."""
    noise = Noise()
    for pairs in controls:
        margins, logprobs = [], [0.0]
        for first, second in pairs:
            changes = score_changes(first, second, RIVALS)
            margins.append(abs(changes[0] - changes[1]) if len(changes) > 1 else 0.0)
            logprobs += map(abs, changes)
        noise = Noise(
            max(noise.worst, *margins, 0),
            max(noise.mean, fmean(margins or [0])),
            max(noise.worst_logprob, *logprobs),
            noise.positions + len(margins),
        )
    return noise


def measure_noise(guard: Guard, takes: Sequence[Take]) -> Noise:
    in_pieces = [pair for take in takes for pair in _in_pieces(guard, take)]
    return noise_between(in_pieces, _at_once(guard, takes) if guard.client.concurrent else ())


def _at_once(guard: Guard, takes: Sequence[Take]) -> Iterator[tuple[Row, Row]]:
    def again(take: Take) -> list[Row]:
        with suppress(Unsupported):
            return rows_along(guard.generate(take.call.asking(logprobs=min(guard.client.depth, 20))), take.tokens)
        return []

    for take, rows in zip(takes, results([started(partial(again, take)) for take in takes]), strict=True):
        yield from zip(take.rows, rows, strict=False)


def _in_pieces(guard: Guard, take: Take) -> list[tuple[Row, Row]]:
    """Feed the prompt and the output back in small pieces. Without a prefix cache, each is one long prompt."""
    prompt = take.request.prompt
    lead = prompt[1:] if guard.client.real_tokens else ()
    call = replace(take.call.asking(prompt=prompt[: len(prompt) - len(lead)]), cache=fresh_cache())
    inside_prompt = range(0, len(lead), max(2 * PIECE, len(lead) // 8))
    every = PIECE if guard.client.concurrent else 1
    positions = [*inside_prompt, *range(len(lead), len(lead) + len(take.tokens), every)]
    with suppress(Unsupported):  # an output that cannot be fed back measures nothing, and the floor holds all the same
        rows = guard.score(call, lead + take.tokens, positions)
        return list(zip(take.rows[::every], rows[len(inside_prompt) :], strict=True))
    return []
