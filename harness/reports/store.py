"""report.json, and the folder of formats around it."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.harness.reports import summary, terminal
from specparity.harness.reports.records import Case, Report, Shard
from specparity.harness.user_files import read_text

SCHEMA = 1
FILE_NAME = "report.json"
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
            "causes": causes,
        },
        "cases": [case_json(case) for case in report.cases],
        "not_run": report.not_run,
    }


def _from_json(data: dict[str, Any]) -> Report:
    report = Report(
        cases=tuple(Case.from_json(case) for case in data["cases"]),
        environment={name: str(value) for name, value in data["environment"].items()},
        flags=tuple(map(str, data.get("flags", ()))),
        outside=bool(data.get("outside")),
        problems=tuple(map(str, data.get("problems", ()))),
        complete=bool(data.get("complete", True)),
        not_run=tuple(map(str, data.get("not_run", ()))),
        shard=Shard(**data["shard"]) if data.get("shard") else None,
        seconds=float(data["summary"].get("seconds", 0)),
    )
    # Using the values here finds one of the wrong type while the file's name is still at hand.
    for count in (*_COUNTS, "seconds"):
        summary.total(report.cases, count)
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
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is not a report of specparity: {type(error).__name__}: {error}") from error


def write(report: Report, folder: Path, previous: Report | None = None) -> None:
    """Each file is replaced in one step, so a reader never finds half of one."""
    from specparity.harness.reports import html, junit, markdown
    from specparity.harness.reports.compare import compare

    changes = compare(previous, report) if previous and report.complete else None
    files = {
        FILE_NAME: json.dumps(to_json(report), indent=1) + "\n",
        "junit.xml": junit.render(report),
        "report.md": markdown.render(report, changes),
        "report.html": html.render(report, changes),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            partial = folder / f".{name}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write a report to {folder}: {error.strerror}") from error
