"""One self-contained page. It has no script, so nothing in a prompt or an output can run."""

from collections import defaultdict
from difflib import SequenceMatcher
from itertools import accumulate
from pathlib import Path

from specparity.harness.core.case_id import CaseId
from specparity.harness.core.text import counted, printable
from specparity.harness.core.verdicts import Finding, Verdict
from specparity.harness.reports import summary
from specparity.harness.reports.compare import ReportChange
from specparity.harness.reports.markdown import TITLES
from specparity.harness.reports.records import RED, Case, Report

MARKS = {
    Verdict.PASSED: "",
    Verdict.WITHIN_NOISE: "≈",
    Verdict.FAILED: "x",
    Verdict.ENGINE_ERROR: "!",
    Verdict.NOT_EXERCISED: "?",
    Verdict.WAIVED: "w",
    Verdict.UNSUPPORTED: "/",
}
"""A sign for each verdict, so that none is told by colour alone."""
MOST_IN_FULL = 1000
MOST_CHARACTERS = 2_000_000
"""Past either limit a failure is shown by its reason and its command, so that the page opens quickly."""
OPEN_CAUSES = 20


def _matrix(report: Report) -> dict[str, dict[str, list[Case]]]:
    rows: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in report.cases:
        rows[case.suite][f"{CaseId.parse(case.id).test} {case.cell}"].append(case)
    return rows


def _in_full(causes: list[summary.Cause]) -> set[str]:
    """The cases that are shown in full. One case of every cause comes before the second of any."""
    cases = [*(cause.example for cause in causes), *(case for cause in causes for case in cause.others)]
    sizes = accumulate(len(case.detail or "") for case in cases)
    return {case.label for case, size in zip(cases[:MOST_IN_FULL], sizes, strict=False) if size <= MOST_CHARACTERS}


def _token_diff(finding: Finding) -> dict[str, list[tuple[bool, str]]]:
    """Each side as stretches of tokens, with whether the other side lacks the stretch."""
    expected, actual = finding.expected_tokens, finding.actual_tokens
    opcodes = SequenceMatcher(None, expected, actual, autojunk=False).get_opcodes()
    return {
        "expected": [(tag != "equal", " ".join(map(str, expected[a:b]))) for tag, a, b, _, _ in opcodes if a < b],
        "actual": [(tag != "equal", " ".join(map(str, actual[a:b]))) for tag, _, _, a, b in opcodes if a < b],
    }


def render(report: Report, changes: list[ReportChange] | None = None) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    causes = summary.causes(report, (*RED, Verdict.WAIVED))
    page = template.render(
        report=report,
        title=TITLES[report.status],
        summary=summary,
        causes=causes,
        open_causes=OPEN_CAUSES,
        in_full=_in_full(causes),
        anchors={case.label: f"{n}-{m}" for n, cause in enumerate(causes) for m, case in enumerate(cause.cases)},
        matrix=_matrix(report),
        changes=changes,
        marks=MARKS,
        counted=counted,
        token_diff=_token_diff,
    )
    return printable(page)
