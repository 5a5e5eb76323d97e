"""report.json, and the folder of formats around it."""

import contextlib
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.core.files import read_text, write_whole
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import summary, terminal
from specparity.harness.reports.records import Case, Report, Shard

SCHEMA = 1
FILE_NAME = "report.json"
EARLIER_NAME = "earlier-report.json"
MOST_BYTES = 1 << 29
_COUNTS = ("tokens_compared", "accepted", "drafted", "prompt_tokens", "cached_tokens")


def case_json(case: Case) -> dict[str, Any]:
    data = {"id": case.id, "suite": case.suite, **asdict(case)}
    if case.finding and not math.isfinite(case.finding.margin or 0):
        data["finding"]["margin"] = None  # JSON has no NaN. The case's detail still shows it.
    return data


def to_json(report: Report) -> dict[str, Any]:
    causes = [
        {"verdict": cause.verdict, "title": cause.title, "cases": len(cause.cases), "command": cause.example.command}
        for cause in summary.causes(report)
    ]
    return {
        "schema": SCHEMA,
        "complete": report.complete,
        "environment": dict(report.environment),
        "flags": report.flags,
        "outside": report.outside,
        "shard": report.shard and asdict(report.shard),
        "problems": report.problems,
        "summary": {
            "status": report.status,
            "verdicts": report.verdicts,
            "seconds": report.seconds,
            **{count: summary.total(report.cases, count) for count in _COUNTS},
            "acceptance_by_depth": summary.acceptance_by_depth(report.cases),
            "reach": summary.reach(report.cases),
            "causes": causes,
        },
        "cases": [case_json(case) for case in report.cases],
        "not_run": report.not_run,
    }


def _check(case: Case) -> None:
    texts = (case.id, case.cell, *(text or "" for text in (case.reason, case.detail, case.command, case.waiver)))
    tokens = (*case.finding.expected_tokens, *case.finding.actual_tokens) if case.finding else ()
    counts = (*(getattr(case, name) for name in (*_COUNTS, "seconds")), *case.evidence.values(), *tokens)
    if not (all(isinstance(text, str) for text in texts) and all(abs(count) < 1 << 64 for count in counts)):
        raise ValueError(f"the case {str(case.id)[:100]} holds a value of the wrong kind")
    if min(getattr(case, name) for name in _COUNTS) < 0:
        raise ValueError(f"the case {case.id[:100]} holds a negative count")


def _from_json(data: dict[str, Any]) -> Report:
    shard = data.get("shard")
    report = Report(
        cases=tuple(Case.from_json(case) for case in data["cases"]),
        environment={name: str(value) for name, value in data["environment"].items()},
        flags=tuple(map(str, data.get("flags", ()))),
        outside=bool(data.get("outside")),
        problems=tuple(map(str, data.get("problems", ()))),
        complete=bool(data.get("complete", True)),
        not_run=tuple(map(str, data.get("not_run", ()))),
        shard=Shard(int(shard["index"]), int(shard["count"]), str(shard["selection"])) if shard else None,
        seconds=float(data["summary"].get("seconds", 0)),
    )
    # Using the values here finds one of the wrong type while the file's name is still at hand.
    for case in report.cases:
        _check(case)
    terminal.render(report)
    return report


def load(path: Path) -> Report:
    """`path` is a report.json or its folder."""
    file = path / FILE_NAME if path.is_dir() else path
    text = read_text(file, MOST_BYTES)
    try:
        data = json.loads(text)
        insist(data["schema"] == SCHEMA, f"{file} has schema {data['schema']!r}, and this release reads {SCHEMA}")
        return _from_json(data)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(f"{file} is not a report of specparity: {type(error).__name__}: {error}") from error


def _stored(folder: Path) -> Report:
    try:
        return load(folder)
    except InputError:
        return Report()


def write(report: Report, folder: Path, previous: Report | None = None) -> None:
    """If a file cannot be written, nothing green is left under the usual names."""
    from specparity.harness.reports import html, junit, markdown
    from specparity.harness.reports.compare import compare

    changes = compare(previous, report) if previous and report.complete else None
    views = {
        "junit.xml": junit.render(report),
        "report.md": markdown.render(report, changes),
        "report.html": html.render(report, changes),
    }
    with contextlib.suppress(OSError):  # The first file says why.
        folder.mkdir(parents=True, exist_ok=True)
    try:
        for name, text in {**views, FILE_NAME: json.dumps(to_json(report), indent=1) + "\n"}.items():
            write_whole(folder / name, text)
    except InputError:
        if green := _stored(folder).status is Status.OK:
            with contextlib.suppress(OSError):  # A new name needs no room.
                (folder / FILE_NAME).replace(folder / EARLIER_NAME)
        for name in (*views, FILE_NAME) if green else views:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        raise


def outdate(folder: Path, *problems: str) -> Report:
    """Marks the folder's report as incomplete, so that it cannot pass for the result of the run that has begun.

    Its cases and flags stay, because `--failed` and `--previous` may still need them.
    """
    report = _stored(folder)
    if not (problems or report.cases):
        return report
    note = {terminal.OUTDATED: "these are an earlier run's cases; the last run in this folder gave no result"}
    environment = {**report.environment, **note} if report.cases else report.environment
    report = replace(report, environment=environment, problems=problems, complete=False)
    write(report, folder)
    return report


def to_keep(report: Report, earlier: Report) -> Report:
    """The report to write: `earlier` stays if the new run did not start, or was stopped by bad input."""
    unstarted = not (report.complete or report.cases or report.not_run)
    refused = report.status is Status.BAD_INPUT and not (report.complete and report.cases)
    if (unstarted or refused) and (earlier.cases or earlier.not_run):
        return replace(earlier, problems=report.problems)
    return report
