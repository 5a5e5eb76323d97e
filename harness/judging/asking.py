"""Sends the same queries to the candidate and the baseline, and holds each answer to the baseline's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from specparity.engine.errors import insist
from specparity.engine.scenario import Scenario
from specparity.engine.settings import Settings
from specparity.harness.checks.judged_run import JudgedRun
from specparity.harness.clients.calls import EXACT_PRECISIONS, Refused, Stalled
from specparity.harness.clients.queries import Answer, Choice, Query
from specparity.harness.clients.threads import results, started
from specparity.harness.core.evidence import NOT_JUDGED, NOT_SEEN, Evidence
from specparity.harness.core.features import Feature, check_offered
from specparity.harness.core.options import Options
from specparity.harness.core.verdicts import EngineError, Failure, Finding, Ledger, NotExercised, Phase, Unsupported
from specparity.harness.judging import answers
from specparity.harness.judging.answers import Breach, Tie
from specparity.harness.judging.by_baseline import BaselineSubject
from specparity.harness.judging.narrowing import explain
from specparity.harness.judging.server_narrowing import SECONDS, ServerNarrowing
from specparity.harness.judging.trial import Trial

DEPTHS = (20, 5)
"""How many logprobs the baseline is asked for where two answers differ. OpenAI's own limit is the second."""
_THE_SAME = f"{NOT_JUDGED} a baseline that does the same"


class Asker:
    """Each query goes to the baseline once in a run."""

    def __init__(self, subject: BaselineSubject) -> None:
        self._subject, self.has_baseline = subject, subject.has_live_baseline
        self._asked_plainly, self._asked_again = cache(self._ask_plainly), cache(self._ask_plainly)
        self._answered: dict[tuple[Settings, tuple[Query, ...]], list[Answer]] = {}
        """Under `in_turn`, a case starts over whenever it needs the other server."""

    def check_offered(self) -> None:
        check_offered(self._subject.driver.describe(), [Feature.ROUTES])
        if not self.has_baseline:
            raise Unsupported("a query in text needs a running baseline")

    def baseline(self, query: Query) -> Answer:
        self.check_offered()
        if isinstance(answer := self._asked_plainly(query), EngineError):
            raise Unsupported(f"it is refused without speculation too: {str(answer).splitlines()[0]}")
        return answer

    def candidate(self, ledger: Ledger, settings: Settings, *queries: Query) -> list[Answer]:
        usage = "ask takes the settings, and then one Query or more"
        insist(isinstance(settings, Settings) and queries and all(isinstance(one, Query) for one in queries), usage)
        for query in queries:
            self.baseline(replace(query, stream=False))
        found = self._answered.get((settings, queries)) or self._together(settings, queries)
        if self._subject.pool.config.in_turn:
            self._answered[settings, queries] = found
        judged = [(query, self._judge(ledger, query, answer)) for query, answer in zip(queries, found, strict=True)]
        if doubts := {replace(query, stream=False) for query, decided in judged if not decided}:
            # Noise parts few answers, and a bug most. So one in doubt is only listed, if others were judged.
            if len(doubts) > 1 or all(replace(query, stream=False) in doubts for query in queries):
                raise NotExercised(
                    "answers differ, and the baseline's logprobs do not show whether noise explains it; "
                    "serve float32 and pass --precision"
                )
            ledger.within_noise = True
            ledger.stand_ins["one answer that differs"] = f"{NOT_JUDGED} logprobs that do not list the other token"
        accepted = sum(answer.acceptance.accepted for answer in found if answer.acceptance)
        ledger.evidence[Evidence.ACCEPTED_DRAFTS] += accepted
        ledger.evidence[Evidence.ANSWERS] += len(found)
        ledger.tokens_compared += sum(answer.new_tokens or 0 for answer in found)
        ledger.required.append(Evidence.ACCEPTED_DRAFTS)
        if not accepted:
            ledger.stand_ins["accepted drafts in the answers to some queries"] = NOT_SEEN
        return found

    def explain(self, settings: Settings, queries: tuple[Query, ...], failure: Failure, options: Options) -> None:
        """What `--narrow` does."""
        trial = Trial(settings, Scenario(()), queries)
        server = ServerNarrowing(lambda one: self.candidate(Ledger(), settings, *one.queries), {})
        explain(server.narrow(trial, failure, SECONDS), trial, failure, options)

    def speed_up(self, run: JudgedRun) -> float | None:
        """The candidate's tokens a second over the baseline's, which plays the same scenario without logprobs."""
        if not self.has_baseline:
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

    def _judge(self, ledger: Ledger, query: Query, answer: Answer) -> bool:
        """False if a difference stays in doubt. What the baseline does too is no fault of speculation."""
        for breach in answers.breaches(query, answer):
            if breach[0] not in (claim for claim, _, _ in answers.breaches(query, self.baseline(query))):
                raise _failure(Phase.STOP, breach, answer)
            ledger.stand_ins[breach[0]] = _THE_SAME
        if query.random:
            return True
        right, decided = self.baseline(replace(query, stream=False)), True
        for choice in answer.choices:
            if (difference := answers.difference(right.choices[0], choice)) is None:
                continue
            if query.stream and answers.difference(self.baseline(query).choices[0], choice) is None:
                ledger.stand_ins["a stream that differs from the whole answer"] = _THE_SAME
            elif right.choices[0].said == choice.said or (tie := self._tie(query, choice)) is Tie.NONE:
                self._refuse_if_it_samples(replace(query, stream=False))
                raise _failure(Phase.ACCEPT, difference, answer)
            else:
                ledger.within_noise, decided = True, decided and tie is Tie.SHOWN
        if answers.miscount(right, answer) and (miscount := answers.miscount(self.baseline(query), answer)):
            raise _failure(Phase.STOP, miscount, answer)
        return decided

    def _refuse_if_it_samples(self, query: Query) -> None:
        """A server may take a field that narrows its sampling, and ignore it."""
        if (query.n > 1 or query.fields.get("temperature", 0) != 0) and isinstance(
            again := self._asked_again(query), Answer
        ):
            first, *others = (*self.baseline(query).choices, *again.choices)
            if any(other.said != first.said for other in others):
                raise Unsupported("the baseline answers in two ways, although its sampling is narrowed to one token")

    def _tie(self, query: Query, found: Choice) -> Tie:
        """In an exact precision a near-tie is so rare that one which does not show is taken for none."""
        subject, tie = self._subject, Tie.UNKNOWN
        for depth in DEPTHS:
            with suppress(Unsupported):
                listed = self.baseline(replace(query, stream=False, n=1, logprobs=depth)).choices[0]
                if any(len(rivals) > 1 for _, _, rivals in listed.listings):
                    regret = subject.tolerance(subject.settings).regret
                    tie = Tie.SHOWN if listed.said == found.said else answers.near_tie(listed, found, regret)
                break
        return Tie.NONE if tie is Tie.UNKNOWN and subject.driver.describe().precision in EXACT_PRECISIONS else tie


def _failure(phase: Phase, breach: Breach, answer: Answer) -> Failure:
    claim, expected, actual = breach
    return Failure(Finding(phase, claim, expected=expected, actual=actual, reproduce=answer.reproduce))
