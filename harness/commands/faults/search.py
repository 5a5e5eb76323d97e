"""Plants each fault in turn and looks for a case that catches it, the hinted one first."""

import sys
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.resources import files

import pytest

from specparity.engine.errors import insist
from specparity.harness import faults
from specparity.harness.commands.faults.results import Control, FaultResult, catches
from specparity.harness.core.case_id import CaseId, Suites, case_id
from specparity.harness.core.options import Options
from specparity.harness.faults.definition import Change, Fault
from specparity.harness.plugin import workers
from specparity.harness.plugin.collector import CaseCollector
from specparity.harness.plugin.runner import Job, execute, run_pytest
from specparity.harness.plugin.stash import OPTIONS
from specparity.harness.reports.records import RED, Case, Report

_FEWEST_TOGETHER = 3


def read_hints(observe: str = "trace") -> dict[str, str]:
    tables = tomllib.loads(files(faults).joinpath("hints.toml").read_text("utf-8"))
    return dict(tables["hints"] | (tables["outputs"] if observe != "trace" else {}) | tables.get(observe, {}))


def nearest_first(ids: Sequence[str], hint: str | None) -> tuple[str, ...]:
    """The ids by their likeness to the hinted case. If that case is gone, its closest relative may do as well."""
    wanted = CaseId.parse(hint or "")

    def distance(id: str) -> tuple[bool, bool, int]:
        case = CaseId.parse(id)
        return case.test != wanted.test, case.file != wanted.file, len(case.axes ^ wanted.axes)

    return tuple(sorted(ids, key=distance))


class _Attempts(CaseCollector):
    def __init__(self, options: Options, plan: Mapping[str, str], on_case: Callable[[str, Case], None]) -> None:
        super().__init__(options)
        self._plan, self._on_case, self._stdout = plan, on_case, sys.stdout

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[workers.PLAN] = {"ids": tuple(dict.fromkeys(self._plan.values()))}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {case_id(item.nodeid): item for item in session.items}
        for name, id in self._plan.items():
            session.config.stash[OPTIONS] = self.options = replace(self.options, faults=(name,))
            # With no next item the session's fixtures end, so no subject or baseline outlives its fault.
            session.config.hook.pytest_runtest_protocol(item=items[id], nextitem=None)
            if self.problems:
                break
            with redirect_stdout(self._stdout):
                self._on_case(name, self.cases.pop(id))
        return True


def attempt(options: Options, plan: Mapping[str, str], on_case: Callable[[str, Case], None]) -> None:
    """Runs each fault on one case, in this process. `plan` gives the case id for each fault's name."""
    if plan:
        attempts = _Attempts(options, plan, on_case)
        code, _ = run_pytest(options, Suites(), attempts)
        insist(not attempts.problems, "; ".join(attempts.problems))
        if code == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt


def _red(report: Report) -> tuple[Case, ...]:
    return tuple(case for case in report.cases if case.verdict in RED)


def _run(job: Job, *changes: Change) -> Report:
    options = replace(job.options, faults=tuple(change.name for change in changes))
    report = execute(replace(job, options=options, workers=min(job.workers, len(job.ids))))
    insist(not report.problems, "; ".join(report.problems))
    if not report.complete and not (job.stop_at_first and _red(report)):
        raise KeyboardInterrupt
    return report


def _until_caught(job: Job, fault: Fault) -> FaultResult:
    """Runs cases until one catches the fault. A red case that is no catch stops pytest, so it is started again."""
    result, ids = FaultResult(fault, ()), job.ids
    while ids and not result.caught_by:
        report = _run(replace(job, ids=ids, stop_at_first=True), fault)
        result, ids = FaultResult(fault, result.red + _red(report)), report.not_run if report.not_run != ids else ()
    return result


def _suspects(job: Job, faults: Sequence[Fault]) -> set[str]:
    """The cases that go red with all these faults planted at once. Only those are then tried for each fault."""
    return {case.id for case in _red(_run(job, *faults))} if len(faults) >= _FEWEST_TOGETHER else set(job.ids)


def first_catches(job: Job, faults: Sequence[Fault], on_result: Callable[[FaultResult], None]) -> list[FaultResult]:
    """Each fault meets its hinted case, and other cases only if that one misses it.

    From outside, the search stops at the hinted case for a fault that is known to show in the trace alone.
    """
    hints, by_name, results = read_hints(job.options.observe), {fault.name: fault for fault in faults}, {}
    orders = {name: nearest_first(job.ids, hints.get(name)) for name in by_name}

    def settle(result: FaultResult) -> None:
        results[result.fault.name] = result
        on_result(result)

    def on_case(name: str, case: Case) -> None:
        fault = by_name[name]
        if catches(fault, case):
            settle(FaultResult(fault, (case,)))
        elif fault.inside_only and job.options.from_outside:
            settle(FaultResult(fault, ()))

    # A crash on the device ruins the CUDA context, so it must happen in a worker.
    apart = [fault for fault in faults if fault.crashes and job.options.device == "cuda"]
    attempt(job.options, {fault.name: orders[fault.name][0] for fault in faults if fault not in apart}, on_case)
    for fault in apart:
        settle(_until_caught(replace(job, ids=orders[fault.name], workers=1), fault))
    missed = [fault for fault in faults if fault.name not in results]
    suspects = _suspects(job, missed)
    for fault in missed:
        settle(_until_caught(replace(job, ids=tuple(id for id in orders[fault.name] if id in suspects)), fault))
    return [results[name] for name in by_name]


def all_catches(job: Job, faults: Sequence[Fault], on_result: Callable[[FaultResult], None]) -> list[FaultResult]:
    """Each fault meets every case."""
    from specparity.harness.commands.faults.equality import token_equality_alone

    hints, results = read_hints(job.options.observe), []
    alone = list(token_equality_alone(job, [fault.name for fault in faults])) if faults else []
    for fault, by_tokens in zip(faults, alone, strict=True):
        red = {case.id: case for case in _red(_run(job, fault))}
        results.append(
            FaultResult(fault, tuple(red[id] for id in nearest_first([*red], hints.get(fault.name))), by_tokens)
        )
        on_result(results[-1])
    return results


def control(job: Job, changes: Sequence[Change]) -> Control:
    """Runs the cases with harmless changes. `not_exercised` is an alarm too, since it would turn a user's CI red."""
    report = _run(job, *changes)
    return Control(tuple(changes), len(report.cases), _red(report))
