"""How a test ended, as a case's record, and the messages that carry it on pytest's reports between processes."""

import json
from dataclasses import asdict, dataclass, field, replace

import pytest

from specparity.harness.core.verdicts import (
    Crash,
    Deferred,
    EngineError,
    Failure,
    Ledger,
    NotExercised,
    Unsupported,
    Verdict,
)
from specparity.harness.reports.records import Case

MOST_CHARACTERS = 20_000
REASON_CHARACTERS = 300

_OURS = (Failure, NotExercised, EngineError, Unsupported, Deferred)
"""Exceptions that are reported by their message alone. Any other comes with its traceback."""
_VERDICTS: tuple[tuple[type[BaseException], Verdict], ...] = (
    (NotExercised, Verdict.NOT_EXERCISED),
    (Unsupported, Verdict.UNSUPPORTED),
    (pytest.skip.Exception, Verdict.UNSUPPORTED),
    (AssertionError, Verdict.FAILED),
    (pytest.fail.Exception, Verdict.FAILED),
    (BaseException, Verdict.ENGINE_ERROR),
)
_ATTRIBUTE = "specparity"
AnyReport = pytest.TestReport | pytest.CollectReport


def first_cause(error: BaseException) -> BaseException:
    """The first exception of a group, as Hypothesis raises when it finds several failures."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _shortened(text: str) -> str:
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def from_error(id: str, error: BaseException, traceback: str) -> Case:
    verdict = next(verdict for kind, verdict in _VERDICTS if isinstance(error, kind))
    ours = isinstance(error, (*_OURS, pytest.skip.Exception))
    message = str(error) if ours else f"{type(error).__name__}: {error}"
    detail = "\n".join([message, *getattr(error, "__notes__", ())]) if ours else traceback
    reason = message.strip().partition("\n")[0][:REASON_CHARACTERS]
    finding = error.finding if isinstance(error, Failure | Crash) else None
    return Case(id, verdict, reason, _shortened(detail), finding)


def with_counts(case: Case, ledger: Ledger) -> Case:
    noisy = case.verdict is Verdict.PASSED and ledger.within_noise
    return replace(
        case,
        verdict=Verdict.WITHIN_NOISE if noisy else case.verdict,
        evidence={str(name): int(ledger.evidence[name]) for name in sorted({*ledger.required, *ledger.evidence})},
        tokens_compared=ledger.tokens_compared,
        accept_lengths={str(length): count for length, count in sorted(ledger.accept_lengths.items())},
        accepted=ledger.accepted,
        drafted=ledger.drafted,
        prompt_tokens=ledger.prompt_tokens,
        cached_tokens=ledger.cached_tokens,
        outputs=tuple(ledger.outputs),
        reach=dict(ledger.reach),
        stand_ins={str(name): other for name, other in sorted(ledger.stand_ins.items())},
    )


@dataclass(frozen=True)
class Started:
    """A case has begun. If its worker dies, this tells which case to blame."""

    id: str


@dataclass(frozen=True)
class Finished:
    case: Case
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BadInput:
    line: str


Notice = Started | Finished | BadInput


def attach(report: AnyReport, message: Notice) -> None:
    setattr(report, _ATTRIBUTE, json.dumps(asdict(message), default=lambda number: number.item()))
    if isinstance(message, BadInput):
        skip(report, "specparity stopped on bad input")  # The collector prints the line, once for all workers.


def received(report: AnyReport) -> Notice | None:
    if not hasattr(report, _ATTRIBUTE):
        return None
    data = json.loads(getattr(report, _ATTRIBUTE))
    if "case" in data:
        return Finished(Case.from_json(data["case"]), data["environment"])
    return Started(**data) if "id" in data else BadInput(**data)


def skip(report: AnyReport, reason: str) -> None:
    report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"Skipped: {reason}")
