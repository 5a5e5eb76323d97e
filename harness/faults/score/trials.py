"""Planting each fault in turn, and running the cases of a job against it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from specparity.engine.errors import insist
from specparity.harness.faults.definition import Change, Fault
from specparity.harness.faults.score.attempts import attempt
from specparity.harness.faults.score.hints import nearest_first, read_hints
from specparity.harness.faults.score.results import Control, Trial, catches
from specparity.harness.reports.records import RED, Case, Report
from specparity.harness.runner import Job, execute

_FEWEST_TOGETHER = 3


def _red(report: Report) -> tuple[Case, ...]:
    return tuple(case for case in report.cases if case.verdict in RED)


def _run(job: Job, *changes: Change) -> Report:
    options = replace(job.options, faults=tuple(change.name for change in changes))
    report = execute(replace(job, options=options, workers=min(job.workers, len(job.ids))))
    insist(not report.problems, "; ".join(report.problems))
    if not report.complete and not (job.stop_at_first and _red(report)):
        raise KeyboardInterrupt
    return report


def _until_caught(job: Job, fault: Fault) -> Trial:
    """A red case that is no catch stops a run too, so the search goes on after it."""
    trial, ids = Trial(fault, ()), job.ids
    while ids and not trial.caught_by:
        report = _run(replace(job, ids=ids, stop_at_first=True), fault)
        trial, ids = Trial(fault, trial.red + _red(report)), report.not_run if report.not_run != ids else ()
    return trial


def _suspects(job: Job, faults: Sequence[Fault]) -> set[str]:
    """The cases that go red with all these faults at once. One pass then spares each of them its own."""
    return {case.id for case in _red(_run(job, *faults))} if len(faults) >= _FEWEST_TOGETHER else set(job.ids)


def first_catches(job: Job, faults: Sequence[Fault], on_trial: Callable[[Trial], None]) -> list[Trial]:
    """Each fault meets its hinted case, and other cases only if that one misses it.

    From outside, the search stops at the hinted case for a fault that is known to show in the trace alone.
    """
    hints, by_name, trials = read_hints(job.options.observe), {fault.name: fault for fault in faults}, {}
    orders = {name: nearest_first(job.ids, hints.get(name)) for name in by_name}

    def settle(trial: Trial) -> None:
        trials[trial.fault.name] = trial
        on_trial(trial)

    def on_case(name: str, case: Case) -> None:
        fault = by_name[name]
        if catches(fault, case):
            settle(Trial(fault, (case,)))
        elif fault.inside_only and job.options.from_outside:
            settle(Trial(fault, ()))

    # A crash on the device ruins the CUDA context, so it must happen in a worker.
    apart = [fault for fault in faults if fault.crashes and job.options.device == "cuda"]
    attempt(job.options, {fault.name: orders[fault.name][0] for fault in faults if fault not in apart}, on_case)
    for fault in apart:
        settle(_until_caught(replace(job, ids=orders[fault.name], workers=1), fault))
    missed = [fault for fault in faults if fault.name not in trials]
    suspects = _suspects(job, missed)
    for fault in missed:
        settle(_until_caught(replace(job, ids=tuple(id for id in orders[fault.name] if id in suspects)), fault))
    return [trials[name] for name in by_name]


def all_catches(job: Job, faults: Sequence[Fault], on_trial: Callable[[Trial], None]) -> list[Trial]:
    """Each fault meets every case."""
    from specparity.harness.faults.score.equality import token_equality_alone

    hints, trials = read_hints(job.options.observe), []
    alone = list(token_equality_alone(job, [fault.name for fault in faults])) if faults else []
    for fault, by_tokens in zip(faults, alone, strict=True):
        red = {case.id: case for case in _red(_run(job, fault))}
        trials.append(Trial(fault, tuple(red[id] for id in nearest_first([*red], hints.get(fault.name))), by_tokens))
        on_trial(trials[-1])
    return trials


def control(job: Job, changes: Sequence[Change]) -> Control:
    """A case that a harmless change leaves unexercised is an alarm too, since it would turn a user's CI red."""
    report = _run(job, *changes)
    return Control(tuple(changes), len(report.cases), _red(report))
