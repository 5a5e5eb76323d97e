"""What became of each fault and harmless change, in faults.json and on a terminal."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError
from specparity.harness.core.files import write_whole
from specparity.harness.core.text import counted, one_line
from specparity.harness.core.verdicts import Phase, Status, Verdict
from specparity.harness.faults.definition import Basis, Change, Fault
from specparity.harness.reports.records import Case

SCHEMA = 1
FILE_NAME = "faults.json"
_ENGINE_CRASHED = ("the engine crashed", "the engine hung")
_MOST_CASES = 5


def catches(fault: Fault, case: Case) -> bool:
    """Whether the case caught the fault. A crash counts only if it is the engine's and the fault is known to crash."""
    if case.verdict is Verdict.ENGINE_ERROR:
        return fault.crashes and (case.reason or "").startswith(_ENGINE_CRASHED)
    return case.verdict is Verdict.FAILED and case.finding is not None


@dataclass(frozen=True)
class FaultResult:
    fault: Fault
    red: tuple[Case, ...]
    """The cases that went red, the hinted one first."""
    token_equality_alone: bool | None = None

    @property
    def caught_by(self) -> list[Case]:
        return [case for case in self.red if catches(self.fault, case)]

    @property
    def diagnosed(self) -> Phase | None:
        """The phase that the first catch names."""
        finding = self.caught_by[0].finding if self.caught_by else None
        return finding.phase if finding else None


@dataclass(frozen=True)
class Control:
    """One run with harmless changes."""

    changes: tuple[Change, ...]
    cases: int
    alarms: tuple[Case, ...]


@dataclass(frozen=True)
class Score:
    results: Sequence[FaultResult]
    controls: Sequence[Control]
    observe: str = "trace"
    dtype: str | None = None

    def is_excused(self, result: FaultResult) -> bool:
        """Whether the fault escaped, and is known to show only in the reference engine's whole trace."""
        return bool(self.observe != "trace" and result.fault.inside_only and not result.caught_by)

    @property
    def caught(self) -> int:
        return sum(bool(result.caught_by) for result in self.results)

    @property
    def phases_agreeing(self) -> int:
        return sum(result.diagnosed is result.fault.phase for result in self.results)

    @property
    def by_basis(self) -> dict[Basis, tuple[int, int]]:
        """How many were caught, and how many planted."""
        groups = {basis: [result for result in self.results if result.fault.basis is basis] for basis in Basis}
        return {basis: (Score(results, ()).caught, len(results)) for basis, results in groups.items() if results}

    @property
    def status(self) -> Status:
        settled = all(result.caught_by or self.is_excused(result) for result in self.results)
        clean = settled and not any(control.alarms for control in self.controls)
        return Status.OK if clean else Status.FAILED


def _result_json(result: FaultResult) -> dict[str, Any]:
    fault = result.fault
    return {
        **{name: getattr(fault, name) for name in ("name", "source", "description", "basis", "crashes", "inside_only")},
        "caught_by": [case.id for case in result.caught_by],
        "reason": next((case.reason for case in result.caught_by), None),
        "token_equality_alone": result.token_equality_alone,
        "expected_phase": fault.phase,
        "diagnosed_phase": result.diagnosed,
    }


def _stored(score: Score) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "observe": score.observe,
        "dtype": score.dtype,
        "summary": {
            "planted": len(score.results),
            "caught": score.caught,
            "phases_agreeing": score.phases_agreeing,
            "by_basis": {basis: {"caught": got, "planted": all} for basis, (got, all) in score.by_basis.items()},
        },
        "faults": [_result_json(result) for result in score.results],
        "harmless": [
            {"name": one.name, "description": one.description, "cases": run.cases, "alarms": [c.id for c in run.alarms]}
            for run in score.controls
            for one in run.changes
        ],
    }


def write(score: Score, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / FILE_NAME, json.dumps(_stored(score), indent=1) + "\n")
    except OSError as error:
        raise InputError(f"cannot write {folder / FILE_NAME}: {error.strerror}") from error


def entry(change: Change) -> str:
    origin = f"{change.source}, {change.basis}" if isinstance(change, Fault) else "harmless"
    return f"{change.name} ({origin})\n    {change.description}"


def result_lines(result: FaultResult, observe: str) -> Iterator[str]:
    fault, catches = result.fault, result.caught_by
    if not catches and fault.inside_only and observe != "trace":
        yield f"unseen  {fault.name}\n    {fault.inside_only}"
        return
    if not catches:
        yield f"ESCAPED {fault.name}"
        yield from (f"    no catch: {case.id}: {one_line(case.reason or '')}" for case in result.red[:_MOST_CASES])
        return
    notes = [f"expected in {fault.phase}", f"diagnosed in {result.diagnosed}" if result.diagnosed else "no phase named"]
    if result.token_equality_alone is not None:
        notes += [
            counted(len(catches), "case"),
            f"greedy tokens {'show' if result.token_equality_alone else 'hide'} it",
        ]
    yield f"caught  {fault.name} ({', '.join(notes)})"
    yield f"    {catches[0].id}"
    yield f"    {one_line(catches[0].reason or '')}"


def control_lines(control: Control) -> Iterator[str]:
    names = ", ".join(change.name for change in control.changes)
    counts = f"{counted(len(control.alarms), 'alarm')} in {counted(control.cases, 'case')}"
    yield f"{'ALARM ' if control.alarms else 'quiet '}  {names} ({counts})"
    yield from (f"    {case.id}: {one_line(case.reason or '')}" for case in control.alarms)


def summary_lines(score: Score) -> Iterator[str]:
    if planted := len(score.results):
        parts = ", ".join(f"{basis} {caught} of {count}" for basis, (caught, count) in score.by_basis.items())
        yield f"{score.caught} of {counted(planted, 'fault')} caught ({parts})"
        if unseen := sum(map(score.is_excused, score.results)):
            yield f"{unseen} of the rest cannot be seen from outside"
        agreeing = score.phases_agreeing
        yield f"the diagnosis names the expected phase for {agreeing} of {planted} ({agreeing / planted:.0%})"
    if changes := sum(len(control.changes) for control in score.controls):
        alarms = sum(len(control.alarms) for control in score.controls)
        yield f"{counted(changes, 'harmless change')} raised {counted(alarms, 'alarm')}"
