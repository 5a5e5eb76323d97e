"""Hold an engine to a recording of an earlier release."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from specparity.engine.requests import Output
from specparity.engine.scenario import Scenario
from specparity.harness.adapters.calls import Row, fresh_cache
from specparity.harness.outside.baseline import ranked
from specparity.harness.outside.guard import Guard
from specparity.harness.outside.noise import noise_between
from specparity.harness.outside.recording import Take
from specparity.harness.outside.stepwise import Stepwise
from specparity.harness.outside.subject import OutsideSubject
from specparity.harness.tolerance import TEST_ALPHA, Tolerance
from specparity.harness.verdicts import Failure, Finding, Ledger, Phase, Unsupported

LOST_BY_NOISE = 0.02
"""The share of accepted drafts that near-ties in a drafter may cost. They win as many as they lose."""
COMPARED = "recorded drafts compared"


class Recorded:
    """The `recorded` fixture."""

    def __init__(self, subject: OutsideSubject, takes: Sequence[Take], ledger: Ledger) -> None:
        self._subject, self._takes, self._ledger = subject, takes, ledger

    @property
    def scenarios(self) -> list[Scenario]:
        """The recorded requests, each alone and from cold caches."""
        return [Scenario.together(take.request) for take in self._takes]

    def assert_same_scores(self) -> None:
        """The candidate reads the recorded tokens, so every position is compared whatever it would have chosen."""
        tolerance = self._subject.tolerance(self._subject.settings)
        candidate = self._subject.stage.candidate(self._subject.settings)
        scorer = Guard(Stepwise(candidate.client), info=candidate.info)
        pairs: list[tuple[Row, Row]] = []
        for take in self._takes:
            rows = scorer.score(replace(take.call, cache=fresh_cache()), take.tokens, range(len(take.tokens)))
            for position, pair in enumerate(zip(take.rows, rows, strict=True)):
                _assert_close(scorer, take, position, pair, tolerance)
                pairs.append(pair)
        self._ledger.evidence["recorded positions scored"] += len(pairs)
        mean, limit = noise_between(pairs).mean, mean_error_limit(tolerance.scale, len(pairs))
        if mean > limit:
            claim = "the scores of recorded tokens moved by more than noise on average"
            raise Failure(Finding(Phase.PREFILL, claim, expected=f"at most {limit:.3g}", actual=f"{mean:.3g}"))

    def assert_acceptance_held(self, outputs: Mapping[str, Output]) -> None:
        """Only outputs that equal the recorded ones are compared, since acceptance depends on the text."""
        if not any(take.accepted for take in self._takes):
            raise Unsupported("the recording holds no accepted draft")
        alike = [(take, out) for take in self._takes if (out := outputs[take.request.id]).tokens == take.tokens]
        counts = [(take.accepted or 0, out.acceptance.accepted, out) for take, out in alike if out.acceptance]
        before, now = sum(count[0] for count in counts), sum(count[1] for count in counts)
        self._ledger.required.append(COMPARED)
        self._ledger.evidence[COMPARED] += before
        least = before - loss_limit(before)
        if now < least:
            _, _, worst = max(counts, key=lambda count: count[0] - count[1])
            claim = "fewer drafts are accepted than in the recording"
            expected = f"{before} as recorded, or at least {least}, in {len(counts)} equal outputs"
            raise Failure(Finding(Phase.DRAFT, claim, expected=expected, actual=str(now), reproduce=worst.reproduce))


def mean_error_limit(scale: float, count: int) -> float:
    """The mean size of `count` Laplace errors exceeds this with a chance below `TEST_ALPHA` (a sub-gamma bound)."""
    rate = -math.log(TEST_ALPHA) / count
    return scale * (1 + math.sqrt(2 * rate) + rate)


def loss_limit(accepted: int) -> int:
    """Noise costs more of this many accepted drafts with a chance below `TEST_ALPHA` (a Poisson tail)."""
    mean, tail, lost = LOST_BY_NOISE * accepted, 1.0, -1
    while mean and tail > TEST_ALPHA:
        lost += 1
        tail -= math.exp(lost * math.log(mean) - mean - math.lgamma(lost + 1))
    return max(lost, 0)


def _assert_close(scorer: Guard, take: Take, position: int, pair: tuple[Row, Row], tolerance: Tolerance) -> None:
    error = noise_between([pair]).worst_logprob
    if error > tolerance.logprob:
        before, now = (", ".join(f"{t}: {score:.3f}" for t, score in ranked(row.shaped)[:4]) for row in pair)
        step = take.call.asking(prompt=take.request.prompt + take.tokens[:position], max_new_tokens=1, logprobs=4)
        claim = "the logprobs after recorded tokens differ from the recording's"
        finding = Finding(Phase.PREFILL, claim, take.request.id, None, position, before, now, error)
        raise Failure(replace(finding, reproduce=scorer.generate(step).reproduce))
