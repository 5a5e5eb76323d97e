"""The figures and groupings that every format of a report shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mode

from specparity.harness.core.case_id import CaseId
from specparity.harness.core.evidence import ASSUMED, NOT_JUDGED, NOT_SEEN, Evidence
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import REACH, Verdict
from specparity.harness.reports.records import HELD, RED, Case, Report

_LACK = re.compile(r"(\S+ does not offer) ([a-z ]+)")
"""Matches the reason for a feature that an engine lacks and no flag supplies. Such reasons share one line."""


@dataclass(frozen=True)
class Cause:
    """Cases that ended the same way for the same reason."""

    verdict: Verdict
    title: str
    cases: tuple[Case, ...]

    @property
    def example(self) -> Case:
        """The case with the fewest axes off their default, which is the simplest to debug."""
        return min(self.cases, key=lambda case: (_title(case) != self.title, case.id.count("=")))

    @property
    def other_symptoms(self) -> list[str]:
        return [title for title in dict.fromkeys(map(_title, self.cases)) if title != self.title]

    @property
    def shared_axes(self) -> str:
        """The axis values that all the cases have, which point to the feature at fault."""
        return ", ".join(sorted(frozenset.intersection(*(CaseId.parse(case.id).axes for case in self.cases))))

    @property
    def others(self) -> list[Case]:
        example = self.example
        return [case for case in self.cases if case is not example]


def _title(case: Case) -> str:
    if case.verdict is Verdict.WAIVED and case.waiver:
        return case.waiver
    return case.finding.title if case.finding else case.reason or "no reason was given"


def causes(report: Report, verdicts: Sequence[Verdict] = RED) -> list[Cause]:
    """The cases grouped by cause, in the order of `verdicts` and the commonest first.

    A trace shows where a run first went wrong, so there one phase is one cause, whichever check saw it.
    """
    groups: dict[tuple[Verdict, str], list[Case]] = defaultdict(list)
    for case in report.cases:
        if case.verdict in verdicts:
            traced = case.finding if case.verdict is Verdict.FAILED and not report.outside else None
            groups[case.verdict, traced.phase if traced else _title(case)].append(case)
    found = [Cause(verdict, mode(map(_title, cases)), tuple(cases)) for (verdict, _), cases in groups.items()]
    return sorted(found, key=lambda cause: (verdicts.index(cause.verdict), -len(cause.cases)))


def total(cases: Iterable[Case], count: str) -> int:
    return sum(getattr(case, count) for case in cases)


def reach(cases: Sequence[Case]) -> dict[str, int]:
    return {name: max((case.reach.get(name, 0) for case in cases), default=0) for name in REACH}


def acceptance_by_depth(cases: Iterable[Case]) -> list[float]:
    """For depths from 1, the share of steps that accepted at least that many drafts."""
    steps: Counter[int] = Counter()
    for case in cases:
        steps.update({int(length): count for length, count in case.accept_lengths.items() if count})
    depths = range(1, max(steps, default=0) + 1)
    return [sum(count for length, count in steps.items() if length >= depth) / steps.total() for depth in depths]


def headline(report: Report) -> str:
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in report.verdicts.items()) or "no case ran"
    tokens = counted(total(report.cases, "tokens_compared"), "token")
    return f"{counts} in {report.seconds:.0f} s; {tokens} compared"


def _bit_identity(cases: Sequence[Case]) -> Iterator[str]:
    """Whether attention was bit-identical, in a line for each cell, because cells differ in their kernels."""
    cells: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        cells[case.cell].update(case.evidence)
    for cell, evidence in cells.items():
        identical, rows = evidence[Evidence.IDENTICAL_ROWS], evidence[Evidence.ATTENTION_ROWS]
        if rows:
            kernel = f"attention with {cell}" if cell else "attention"
            word = "bit-identical" if identical == rows else "within rounding of the oracle"
            yield f"{kernel}: {word} ({identical:,} of {rows:,} rows have the bits of the same token decoded alone)"


def figures(report: Report) -> list[str]:
    lines = []
    if drafted := total(report.cases, "drafted"):
        accepted = total(report.cases, "accepted")
        lines.append(f"acceptance: {accepted:,} of {drafted:,} drafted tokens ({accepted / drafted:.1%})")
    if shares := acceptance_by_depth(report.cases):
        lines.append("acceptance by depth: " + ", ".join(f"{d}: {share:.0%}" for d, share in enumerate(shares, 1)))
    lines += _bit_identity([case for case in report.cases if case.verdict in HELD])
    prompt, output, at_once = reach(report.cases).values()
    if prompt:
        sizes = f"prompts of {counted(prompt, 'token')}, outputs of {output:,}, {counted(at_once, 'request')} at once"
        lines.append(f"reach: {sizes}; nothing larger was judged")
    if left_out := report.environment.get("prompts_left_out"):
        lines.append(f"prompts left out: {left_out}")
    if report.outside:
        suites = Counter(case.suite for case in report.cases if case.verdict in (*HELD, Verdict.FAILED))
        lines += ["judged: " + ", ".join(f"{suite} ({count})" for suite, count in suites.items())] if suites else []
        shown = ("device", "precision", "sensitivity", "logs", "speed-up", "parameters that")
        lines += [
            f"{name}: {value}"
            for name, value in report.environment.items()
            if "noise" in name or name.startswith(shown)
        ]
    return lines


def _stand_ins(report: Report) -> Iterator[str]:
    held = [case for case in report.cases if case.verdict in HELD]
    for other in dict.fromkeys(other for case in held for other in case.stand_ins.values()):
        names = dict.fromkeys(name for case in held for name, one in case.stand_ins.items() if one == other)
        cases = counted(sum(other in case.stand_ins.values() for case in held), "case")
        start = other if other.startswith((ASSUMED, NOT_SEEN, NOT_JUDGED)) else f"only a stand-in was seen ({other})"
        yield f"{start}, in {cases}: {'; '.join(names)}"


def _could_have_failed(case: Case) -> bool:
    """Whether a waived bug would have shown: the case passed outright, and half its counted steps had no near-tie."""
    firm, steps = (case.evidence.get(name, 0) for name in (Evidence.FIRM_STEPS, Evidence.COUNTED_STEPS))
    return case.verdict is Verdict.PASSED and 2 * firm >= steps and "acceptance" not in case.stand_ins


def _passing_waivers(report: Report) -> Iterator[str]:
    held = Counter((case.waiver, _could_have_failed(case)) for case in report.cases if case.verdict in HELD)
    needed = Counter(case.waiver for case in report.cases if case.verdict is Verdict.WAIVED)
    for (waiver, sharp), count in held.items():
        if waiver:
            start = "passes again" if sharp else "too noisy to tell whether it is mended"
            end = f"; still needed for {counted(needed[waiver], 'other')}" if needed[waiver] else ""
            yield f"{start}: {counted(count, 'case')} under the waiver {waiver}{end}"


def remarks(report: Report) -> list[str]:
    """What was waived, not judged or not run: all that a green count does not cover."""
    lines = []
    found = causes(report, (Verdict.WAIVED, Verdict.UNSUPPORTED))
    lacks = {cause.title: match for cause in found if (match := _LACK.fullmatch(cause.title))}
    if len(lacks) > 1:
        counts = [f"{lacks[cause.title][2]} ({len(cause.cases)})" for cause in found if cause.title in lacks]
        lines.append(f"not judged (unsupported): {next(iter(lacks.values()))[1]} {', '.join(counts)}")
        found = [cause for cause in found if cause.title not in lacks]
    for cause in found:
        word = "waived" if cause.verdict is Verdict.WAIVED else "not judged (unsupported)"
        suites = ", ".join(dict.fromkeys(case.suite for case in cause.cases))
        lines.append(f"{word}: {counted(len(cause.cases), 'case')} of {suites}: {cause.title}")
    lines += [*_stand_ins(report), *_passing_waivers(report)]
    if not report.complete:
        left = f", with {len(report.not_run):,} not run" if report.not_run else ""
        lines.append(f"incomplete: the run was cut short{left}")
    elif not report.judged:
        lines.append("nothing was judged" + (" that is not waived" if Verdict.WAIVED in report.verdicts else ""))
    elif report.lost_its_server:
        lines.append("undecided: a server stopped answering, and a waiver does not judge the cases after that")
    return lines
