"""Control runs: how far the baseline's scores move when nothing changes but the shape of the work."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from specparity.engine.requests import Output, Tokens
from specparity.harness.adapters.calls import Call, Row, fresh_cache
from specparity.harness.adapters.protocol import Feature
from specparity.harness.adapters.scoring import rows_along
from specparity.harness.outside.baseline import BaselineReference, ranked
from specparity.harness.outside.guard import Guard
from specparity.harness.outside.precision import FLOORS
from specparity.harness.outside.threads import results, started
from specparity.harness.tolerance import Tolerance
from specparity.harness.verdicts import Unsupported

PIECE = 4
"""Tokens fed at once by the control that imitates a verify pass."""
RIVALS = 4
"""How many of the likeliest tokens are compared."""
HEADROOM = 3
"""A run judges far more tokens than the controls do, so its worst error is larger."""


@dataclass(frozen=True)
class Noise:
    worst: float = 0.0
    """The largest change in the margin between the two best tokens."""
    mean: float = 0.0
    """The mean change in that margin, in the noisiest control."""
    worst_logprob: float = 0.0
    positions: int = 0

    def tolerance(self, precision: str) -> Tolerance:
        floor = FLOORS[precision]
        regret = max(floor.error, HEADROOM * self.worst)
        logprob = max(2 * floor.error, HEADROOM * self.worst_logprob, regret)
        return Tolerance(logprob, regret, max(floor.scale, 2 * self.mean))


def noise_between(*controls: Iterable[tuple[Row, Row]]) -> Noise:
    """Each control is pairs of rows for the same position."""
    noise = Noise()
    for pairs in controls:
        margins, logprobs = [], [0.0]
        for first, second in pairs:
            other = dict(second.shaped)
            # A token that fell off the list lies at its end or lower.
            changes = [score - other.get(token, min(other.values())) for token, score in ranked(first.shaped)[:RIVALS]]
            margins.append(abs(changes[0] - changes[1]) if len(changes) > 1 else 0.0)
            logprobs += map(abs, changes)
        noise = Noise(
            max(noise.worst, *margins, 0),
            max(noise.mean, fmean(margins or [0])),
            max(noise.worst_logprob, *logprobs),
            noise.positions + len(margins),
        )
    return noise


def measure_noise(guard: Guard, reference: BaselineReference, own: Sequence[tuple[Call, Output]]) -> Noise:
    """`own` holds the baseline's greedy outputs, each made alone."""
    if Feature.LOGPROBS not in guard.info.features:
        return Noise()
    paths = [(call, output.tokens, reference.rows(call, output.tokens)) for call, output in own]
    in_pieces = [pair for path in paths for pair in _in_pieces(guard, *path)]
    return noise_between(in_pieces, _at_once(guard, paths) if guard.client.concurrent else ())


def _at_once(guard: Guard, paths: Sequence[tuple[Call, Tokens, list[Row]]]) -> Iterator[tuple[Row, Row]]:
    calls = [call.asking(logprobs=min(guard.client.depth, 20)) for call, _, _ in paths]
    outputs = results([started(partial(guard.generate, call)) for call in calls])
    for (_, tokens, rows), output in zip(paths, outputs, strict=True):
        yield from zip(rows, rows_along(output, tokens), strict=False)


def _in_pieces(guard: Guard, call: Call, tokens: Tokens, rows: list[Row]) -> list[tuple[Row, Row]]:
    """Feed the prompt and the output back in small pieces. Without a prefix cache, each is one long prompt."""
    prompt = call.request.prompt
    lead = prompt[1:] if guard.client.real_tokens else ()
    call = replace(call.asking(prompt=prompt[: len(prompt) - len(lead)]), cache=fresh_cache())
    inside_prompt = range(0, len(lead), max(2 * PIECE, len(lead) // 8))
    every = 1 if not guard.client.concurrent else PIECE
    positions = range(0, len(tokens), every)
    try:
        again = guard.score(call, lead + tokens, [*inside_prompt, *(len(lead) + n for n in positions)])
    except Unsupported:  # this output cannot be fed back, and the floor holds all the same
        return []
    return list(zip(rows[::every], again[len(inside_prompt) :], strict=True))
