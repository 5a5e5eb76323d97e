"""What the process that runs a case tells the one that reports. It rides on pytest's reports, as JSON."""

import json
from dataclasses import asdict, dataclass, field

import pytest

from specparity.harness.reports.records import Case

_ATTRIBUTE = "specparity"
AnyReport = pytest.TestReport | pytest.CollectReport


@dataclass(frozen=True)
class Started:
    """Tells whose failure it is if the worker dies."""

    id: str


@dataclass(frozen=True)
class Finished:
    case: Case
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class BadInput:
    line: str


Message = Started | Finished | BadInput


def attach(report: AnyReport, message: Message) -> None:
    setattr(report, _ATTRIBUTE, json.dumps(asdict(message), default=lambda number: number.item()))
    if isinstance(message, BadInput):
        skip(report, "specparity stopped on bad input")  # The recorder prints the line, once for all workers.


def received(report: AnyReport) -> Message | None:
    if not hasattr(report, _ATTRIBUTE):
        return None
    data = json.loads(getattr(report, _ATTRIBUTE))
    if "case" in data:
        return Finished(Case.from_json(data["case"]), data["environment"])
    return Started(**data) if "id" in data else BadInput(**data)


def skip(report: AnyReport, reason: str) -> None:
    report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"Skipped: {reason}")
