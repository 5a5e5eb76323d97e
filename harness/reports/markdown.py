"""Markdown for a pull request. All text from a run stands in code blocks, where it cannot link, mention or embed."""

import re
from collections.abc import Iterable

from specparity.harness.core.text import printable
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import summary, terminal
from specparity.harness.reports.compare import ReportChange
from specparity.harness.reports.records import Report

BLOCK_CHARACTERS = 12_000
"""Four blocks fit GitHub's limit of 65,536 characters for a comment."""
TITLES = {Status.OK: "passed", Status.FAILED: "failed", Status.BAD_INPUT: "bad input", Status.UNDECIDED: "undecided"}


def block(lines: Iterable[str]) -> str:
    text = printable("\n".join(lines))
    if len(text) > BLOCK_CHARACTERS:
        text = text[:BLOCK_CHARACTERS] + "\n[cut here: report.html has the rest]"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def render(report: Report, changes: list[ReportChange] | None = None) -> str:
    parts = [f"### specparity: {TITLES[report.status]}", block([*report.problems, terminal.render_totals(report)])]
    if summary.causes(report):
        parts += ["#### Causes", block([terminal.render_causes(report)])]
    if changes is not None:
        parts += ["#### Since the previous report", block(map(str, changes)) if changes else "Nothing changed."]
    environment = block(f"{name}: {value}" for name, value in report.environment.items())
    parts.append(f"<details><summary>Environment</summary>\n\n{environment}\n\n</details>")
    return "\n\n".join(parts) + "\n"
