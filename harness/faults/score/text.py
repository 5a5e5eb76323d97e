"""The fault score on a terminal."""

from collections.abc import Iterator

from specparity.harness.faults.definition import Change, Fault
from specparity.harness.faults.score.results import Control, Score, Trial
from specparity.harness.reports.plain import counted, one_line

_MOST_CASES = 5


def entry(change: Change) -> str:
    origin = f"{change.source}, {change.basis}" if isinstance(change, Fault) else "harmless"
    return f"{change.name} ({origin})\n    {change.description}"


def trial_lines(trial: Trial, observe: str) -> Iterator[str]:
    fault, catches = trial.fault, trial.caught_by
    if not catches and fault.inside_only and observe == "outputs":
        yield f"unseen  {fault.name}\n    {fault.inside_only}"
        return
    if not catches:
        yield f"ESCAPED {fault.name}"
        yield from (f"    no catch: {case.id}: {one_line(case.reason or '')}" for case in trial.red[:_MOST_CASES])
        return
    notes = [f"expected in {fault.phase}", f"diagnosed in {trial.diagnosed}" if trial.diagnosed else "no phase named"]
    if trial.token_equality_alone is not None:
        notes += [counted(len(catches), "case"), f"greedy tokens {'show' if trial.token_equality_alone else 'hide'} it"]
    yield f"caught  {fault.name} ({', '.join(notes)})"
    yield f"    {catches[0].id}"
    yield f"    {one_line(catches[0].reason or '')}"


def control_lines(control: Control) -> Iterator[str]:
    names = ", ".join(change.name for change in control.changes)
    counts = f"{counted(len(control.alarms), 'alarm')} in {counted(control.cases, 'case')}"
    yield f"{'ALARM ' if control.alarms else 'quiet '}  {names} ({counts})"
    yield from (f"    {case.id}: {one_line(case.reason or '')}" for case in control.alarms)


def summary_lines(score: Score) -> Iterator[str]:
    if planted := len(score.trials):
        parts = ", ".join(f"{basis} {caught} of {count}" for basis, (caught, count) in score.by_basis.items())
        yield f"{score.caught} of {counted(planted, 'fault')} caught ({parts})"
        if unseen := sum(map(score.is_excused, score.trials)):
            yield f"{unseen} of the rest cannot be seen from outside"
        agreeing = score.phases_agreeing
        yield f"the diagnosis names the expected phase for {agreeing} of {planted} ({agreeing / planted:.0%})"
    if changes := sum(len(control.changes) for control in score.controls):
        alarms = sum(len(control.alarms) for control in score.controls)
        yield f"{counted(changes, 'harmless change')} raised {counted(alarms, 'alarm')}"
