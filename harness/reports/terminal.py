"""Progress and the summary: live in a terminal, plain lines in a log."""

import shutil
import textwrap
import time
from collections import Counter
from typing import TextIO

from specparity.harness.core.text import counted, for_log, one_line
from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports import summary
from specparity.harness.reports.records import RED, Case, Report

CAUSES_IN_FULL = 8
OTHERS_NAMED = 3
LOG_INTERVAL = 15.0
RED_CASES_LOGGED = 20
OUTDATED = "outdated"
"""A key of the environment, in a report that a later run has marked and not replaced."""


def _heading(cause: summary.Cause) -> str:
    return f"{cause.verdict.upper()}: {counted(len(cause.cases), 'case')}"


def _cause_in_full(cause: summary.Cause) -> str:
    example, others = cause.example, cause.others
    lines = [example.label, textwrap.indent(example.detail or cause.title, "  ")]
    lines += [f"in other cases: {symptom}" for symptom in cause.other_symptoms]
    lines += [f"also: {case.label}" for case in others[:OTHERS_NAMED]]
    lines += [f"and {len(others) - OTHERS_NAMED:,} more"] if len(others) > OTHERS_NAMED else []
    lines += [f"reproduce: {example.command}"] if example.command else []
    shared = f", all with {cause.shared_axes}" if others and cause.shared_axes else ""
    return f"{_heading(cause)}{shared}\n" + textwrap.indent("\n".join(lines), "  ")


def render_totals(report: Report) -> str:
    lines = [*summary.figures(report), *summary.remarks(report), summary.headline(report)]
    if OUTDATED in report.environment:
        lines.insert(0, f"{OUTDATED}: {report.environment[OUTDATED]}")
    return "\n".join(map(one_line, lines))


def render_causes(report: Report) -> str:
    causes = summary.causes(report)
    blocks = [_cause_in_full(cause) for cause in causes[:CAUSES_IN_FULL]]
    brief = [f"{_heading(cause)}: {cause.title} ({cause.example.label})" for cause in causes[CAUSES_IN_FULL:]]
    return for_log("\n\n".join(filter(None, [*blocks, "\n".join(brief)])))


def render(report: Report) -> str:
    return "\n\n".join(filter(None, (render_causes(report), render_totals(report))))


class Progress:
    """A status line: rewritten in place on a terminal, and printed now and then in a log. Call it with each case."""

    def __init__(self, stream: TextIO, total: int = 0, verbose: bool = False) -> None:
        self._stream, self._total, self._verbose = stream, total, verbose
        self._live = stream.isatty()
        self._counts: Counter[Verdict] = Counter()
        self._started = self._logged = time.monotonic()

    def __call__(self, case: Case) -> None:
        self._counts[case.verdict] += 1
        early_red = case.verdict in RED and sum(self._counts[verdict] for verdict in RED) <= RED_CASES_LOGGED
        if self._verbose or early_red:
            self.write(one_line(f"{case.verdict} {case.id}") + "\n")
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self._counts.items())
        self.status(f"[{self._counts.total()}/{self._total}] {time.monotonic() - self._started:.0f} s: {counts}")

    def status(self, line: str) -> None:
        if self._live:
            self.write(one_line(line)[: shutil.get_terminal_size().columns - 1])
        elif time.monotonic() - self._logged >= LOG_INTERVAL:
            self._logged = time.monotonic()
            self.write(one_line(line) + "\n")

    def close(self) -> None:
        self.write("\n" if any(self._counts[verdict] for verdict in RED) else "")

    def write(self, text: str) -> None:
        """In place of the status line."""
        self._stream.write(("\r\x1b[K" if self._live else "") + text)
        self._stream.flush()
