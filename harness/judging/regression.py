"""Checks against a baseline beyond single runs: its scores, a recording's acceptance, and the summed regret."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from specparity.engine.requests import Output
from specparity.engine.scenario import Scenario
from specparity.harness.baseline.noise import HEADROOM, ScoredOutput, noise_between
from specparity.harness.baseline.scorer import ranked
from specparity.harness.checks.outputs.tokens import too_much_regret
from specparity.harness.checks.subject import Subject
from specparity.harness.clients.calls import Row, fresh_cache
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.clients.one_token import OneTokenClient
from specparity.harness.core.tolerance import loss_limit, mean_error_limit
from specparity.harness.core.verdicts import Failure, Finding, Ledger, Phase, Unsupported
from specparity.harness.judging.by_baseline import BaselineSubject

COMPARED = "recorded drafts compared"


class Recorded:
    def __init__(self, subject: BaselineSubject, ledger: Ledger) -> None:
        self._subject, self._scored_outputs, self._ledger = subject, subject.scored_outputs, ledger

    @property
    def scenarios(self) -> list[Scenario]:
        """The recorded requests, each alone and from cold caches."""
        return [Scenario.together(scored.request) for scored in self._scored_outputs]

    def assert_same_scores(self) -> None:
        """The candidate's logprobs along the recorded tokens equal the recorded ones, whatever it would have chosen."""
        tolerance = self._subject.tolerance(self._subject.settings)
        candidate = self._subject.pool.candidate(self._subject.settings)
        if not self._scored_outputs or not candidate.client.real_tokens:
            raise Unsupported(f"{candidate.info.name} shows no logprobs for given tokens")
        if self._subject.recording is None and self._subject.pool.one_model:
            raise Unsupported(
                "one loaded model is its own baseline, so its scores cannot differ; it needs --recording FILE"
            )
        scorer = CheckedClient(OneTokenClient(candidate.client), info=candidate.info)
        pairs: dict[tuple[int, int], tuple[Row, Row]] = {}
        for number, scored in enumerate(self._scored_outputs):
            rows = scorer.score(replace(scored.call, cache=fresh_cache()), scored.tokens, range(len(scored.tokens)))
            for position, pair in enumerate(zip(scored.rows, rows, strict=True)):
                self._assert_close(scorer, scored, position, pair, tolerance.logprob)
                pairs[number, position] = pair
        self._ledger.evidence["positions that the candidate scored"] += len(pairs)
        mean, limit = noise_between(pairs.values()).mean, mean_error_limit(tolerance.scale, len(pairs))
        if mean > limit:
            claim = "the candidate's scores differ from the reference's by more than noise on average"
            number, position = max(pairs, key=lambda place: noise_between([pairs[place]]).worst)
            again = _asking_for(scorer, self._scored_outputs[number], position)
            expected, actual = f"at most {limit:.3g}", f"{mean:.3g}"
            raise Failure(Finding(Phase.PREFILL, claim, expected=expected, actual=actual, reproduce=again))

    def assert_acceptance_held(self, outputs: Mapping[str, Output]) -> None:
        """No fewer drafts are accepted than recorded. Only equal outputs count, as acceptance depends on the text."""
        if not any(scored.accepted for scored in self._scored_outputs):
            raise Unsupported("the recording holds no accepted draft")
        alike = [
            (scored, out)
            for scored in self._scored_outputs
            if (out := outputs[scored.request.id]).tokens == scored.tokens
        ]
        counts = [(scored.accepted or 0, out.acceptance.accepted, out) for scored, out in alike if out.acceptance]
        before, now = sum(count[0] for count in counts), sum(count[1] for count in counts)
        self._ledger.required.append(COMPARED)
        self._ledger.evidence[COMPARED] += before
        least = before - loss_limit(before)
        if now < least:
            _, _, worst = max(counts, key=lambda count: count[0] - count[1])
            claim = "fewer drafts are accepted than in the recording"
            expected = f"{before} as recorded, or at least {least}, in {len(counts)} equal outputs"
            raise Failure(Finding(Phase.DRAFT, claim, expected=expected, actual=str(now), reproduce=worst.reproduce))

    def _assert_close(
        self, scorer: CheckedClient, scored: ScoredOutput, position: int, pair: tuple[Row, Row], limit: float
    ) -> None:
        """Compares one position. Only the baseline's own cold rescoring can widen the limit, never the candidate's."""
        if (error := noise_between([pair]).worst_logprob) <= limit:
            return
        cold = self._subject.scorer(self._subject.settings).cold_row(scored.call, scored.tokens, position)
        if error > HEADROOM * noise_between([(pair[0], cold)]).worst_logprob:
            before, now = (", ".join(f"{t}: {score:.3f}" for t, score in ranked(row)[:4]) for row in pair)
            claim = "the candidate's logprobs after given tokens are not the reference's"
            place = len(scored.request.prompt) + position
            finding = Finding(Phase.PREFILL, claim, scored.request.id, None, place, before, now, error)
            raise Failure(replace(finding, reproduce=_asking_for(scorer, scored, position)))
        self._ledger.within_noise = True


def _asking_for(scorer: CheckedClient, scored: ScoredOutput, position: int) -> str | None:
    """The command that shows the candidate's scores at this position."""
    step = scored.call.asking(prompt=scored.request.prompt + scored.tokens[:position], max_new_tokens=1, logprobs=4)
    return scorer.generate(step).reproduce


@dataclass(frozen=True)
class WholeRun:
    subject: Subject
    ledger: Ledger

    @property
    def greedy_tokens(self) -> int:
        return len(self.ledger.choices)

    def assert_regret_is_noise(self) -> None:
        self.ledger.evidence["greedy tokens of the whole run"] += self.greedy_tokens
        if finding := too_much_regret(self.ledger.choices.values(), self.subject.tolerance(self.subject.settings)):
            raise Failure(finding)
