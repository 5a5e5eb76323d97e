"""Sends the same queries to the candidate and the baseline, and holds each answer to the baseline's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from specparity.engine.settings import Settings
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.clients.calls import EXACT_PRECISIONS, Refused, Stalled
from specparity.harness.clients.queries import Answer, Choice, Query
from specparity.harness.clients.threads import results, started
from specparity.harness.core.evidence import NOT_JUDGED, NOT_SEEN, Evidence
from specparity.harness.core.features import Feature, check_offered
from specparity.harness.core.verdicts import EngineError, Failure, Finding, Ledger, NotExercised, Phase, Unsupported
from specparity.harness.judging import answers
from specparity.harness.judging.by_baseline import BaselineSubject

DEPTHS = (20, 5)
"""How many logprobs the baseline is asked for where two answers differ. OpenAI's own limit is the second."""


class Asker:
    """Each query goes to the baseline once in a run."""

    def __init__(self, subject: BaselineSubject) -> None:
        self._subject = subject
        self._asked_plainly = cache(self._ask_plainly)
        self._answered: dict[tuple[Settings, tuple[Query, ...]], list[Answer]] = {}
        """Under `in_turn`, a case starts over whenever it needs the other server."""

    def baseline(self, query: Query) -> Answer:
        check_offered(self._subject.driver.describe(), [Feature.ROUTES])
        if not self._subject.has_live_baseline:
            raise Unsupported("a query in text needs a running baseline")
        if isinstance(answer := self._asked_plainly(query), EngineError):
            raise Unsupported(f"it is refused without speculation too: {str(answer).splitlines()[0]}")
        return answer

    def candidate(self, ledger: Ledger, settings: Settings, *queries: Query) -> list[Answer]:
        for query in queries:
            self.baseline(replace(query, stream=False))
        found = self._answered.get((settings, queries)) or self._together(settings, queries)
        if self._subject.pool.config.in_turn:
            self._answered[settings, queries] = found
        for query, answer in zip(queries, found, strict=True):
            self._judge(ledger, query, answer)
        accepted = sum(answer.acceptance.accepted for answer in found if answer.acceptance)
        ledger.evidence[Evidence.ACCEPTED_DRAFTS] += accepted
        ledger.evidence[Evidence.ANSWERS] += len(found)
        ledger.tokens_compared += sum(answer.new_tokens or 0 for answer in found)
        ledger.required.append(Evidence.ACCEPTED_DRAFTS)
        if not accepted:
            ledger.stand_ins["accepted drafts in the answers to some queries"] = NOT_SEEN
        return found

    def speed_up(self, run: JudgedRun) -> float | None:
        """The candidate's tokens a second over the baseline's, which plays the same scenario without logprobs."""
        if not self._subject.has_live_baseline:
            return None
        plain = self._subject.driver.run(replace(run.settings.as_plain(), prefix_cache=True), run.played.scenario)
        ours, theirs = (
            sum(len(one.tokens) for one in side.outputs.values()) / side.seconds for side in (run.played, plain)
        )
        return ours / theirs

    def _together(self, settings: Settings, queries: Sequence[Query]) -> list[Answer]:
        server = self._subject.pool.candidate(settings)
        if not server.client.concurrent:
            return list(map(server.answer, queries))
        return results([started(partial(server.answer, query)) for query in queries])

    def _ask_plainly(self, query: Query) -> Answer | EngineError:
        """Some servers refuse by an internal error or by hanging up. One that then answers again is alive."""
        server = self._subject.pool.baseline()
        try:
            return server.answer(query)
        except Refused as refusal:
            return refusal
        except Stalled:
            raise
        except EngineError as error:
            server.answer(Query("one", 1))
            return error

    def _judge(self, ledger: Ledger, query: Query, answer: Answer) -> None:
        """What the baseline does too is the engine's own way, and no fault of speculation."""
        for claim, expected, actual in answers.breaches(query, answer):
            if claim not in (breach[0] for breach in answers.breaches(query, self.baseline(query))):
                raise Failure(Finding(Phase.STOP, claim, expected=expected, actual=actual, reproduce=answer.reproduce))
            ledger.stand_ins[claim] = f"{NOT_JUDGED} a baseline that does the same"
        right = self.baseline(replace(query, stream=False)).choices[0]
        for choice in () if query.random else answer.choices:
            if (breach := answers.difference(right, choice)) is None:
                continue
            if query.stream and answers.difference(self.baseline(query).choices[0], choice) is None:
                ledger.stand_ins["a stream that differs from the whole answer"] = (
                    f"{NOT_JUDGED} a baseline that does the same"
                )
            elif right.said != choice.said and self._is_noise(query, right, choice):
                ledger.within_noise = True
            else:
                claim, expected, actual = breach
                raise Failure(
                    Finding(Phase.ACCEPT, claim, expected=expected, actual=actual, reproduce=answer.reproduce)
                )

    def _is_noise(self, query: Query, right: Choice, found: Choice) -> bool:
        subject, listed = self._subject, right
        for depth in DEPTHS:
            with suppress(Unsupported):
                listed = self.baseline(replace(query, stream=False, n=1, logprobs=depth)).choices[0]
                break
        precision = subject.driver.describe().precision
        exact, regret = precision in EXACT_PRECISIONS, subject.tolerance(subject.settings).regret
        if any(len(rivals) > 1 for _, _, rivals in listed.listings):
            return listed.said == found.said or answers.near_tie(listed, found, regret, exact)
        if not exact:
            raise NotExercised(
                f"two answers differ, and without logprobs on this route noise in {precision} cannot be told from a "
                "bug; serve float32 and pass --precision"
            )
        return False
