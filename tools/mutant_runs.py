"""Runs cases on throwaway copies of the package: a task on each line of its input, each in a fork of its own."""

import faulthandler
import gc
import importlib
import json
import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import coverage

DIED = "hung or died"
_MOST_MEMORY = 16 << 30
"""A mutated size must not take the machine down."""
_SLOW_IMPORTS = ("torch", "pytest", "hypothesis", "numpy", "tokenizers")


def survey(tree: Path, selectors: list[str], observe: str) -> dict[str, Any]:
    """Runs the clean engine, and notes each case's time and the cases that reach each line."""
    from specparity.harness.core.options import Options
    from specparity.harness.core.verdicts import Verdict
    from specparity.harness.plugin.runner import Job, collect, execute
    from specparity.harness.reports.records import RED
    from specparity.harness.selection.selectors import Catalogue

    ids, broken = collect(Options(observe=observe))
    selection = Catalogue(ids).select(selectors or ["*"])
    if problems := (*selection.problems, *(f"{case.id} cannot be collected" for case in broken)):
        return {"problem": problems[0]}
    tracer = coverage.Coverage(data_file=None, config_file=False, include=[f"{tree}/engine/*", f"{tree}/kernels/*"])
    upcoming = iter(selection.ids)

    def begin_next_case(*_: object) -> None:
        tracer.switch_context(next(upcoming, ""))

    with tracer.collect():
        begin_next_case()
        report = execute(Job(Options(observe=observe), selection.ids), begin_next_case)
    if red := [case.id for case in report.cases if case.verdict in RED] or report.problems or report.not_run:
        return {"problem": f"the clean engine does not pass: {red[0]}"}
    data = tracer.get_data()
    reach = {
        f"{Path(file).relative_to(tree).as_posix()}:{line}": cases
        for file in data.measured_files()
        for line, cases in data.contexts_by_lineno(file).items()
    }
    if not reach:
        return {"problem": "the cases did not run the copy of the engine"}
    judged = (case for case in report.cases if case.verdict != Verdict.UNSUPPORTED)
    return {"seconds": {case.id: case.seconds for case in judged}, "reach": reach}


def first_red(ids: list[str], patience: float, observe: str, tell: Callable[..., None]) -> dict[str, Any]:
    """The process ends itself when a case takes longer than `patience`."""
    faulthandler.dump_traceback_later(patience, exit=True)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    from specparity.harness.core.options import Options
    from specparity.harness.plugin.runner import Job, execute
    from specparity.harness.reports.records import RED, Case

    green: list[str] = []

    def on_case(case: Case) -> None:
        faulthandler.dump_traceback_later(patience, exit=True, file=2)
        green.extend([case.id] * (case.verdict not in RED))
        tell(green=len(green))

    report = execute(Job(Options(observe=observe), tuple(ids), stop_at_first=True), on_case)
    reds = [str(case.verdict) for case in report.cases if case.verdict in RED] + ["refused"] * len(report.problems)
    if not reds and not report.complete:
        raise KeyboardInterrupt  # A run that was cut short says nothing of its mutant.
    return {"problem": next(iter(reds), None)}


def perform(task: dict[str, Any], tell: Callable[..., None]) -> dict[str, Any]:
    tree = Path(task["tree"])
    os.environ["PYTHONPATH"] = str(tree.parent)  # for the ranks' processes
    sys.path.insert(0, str(tree.parent))
    if "ids" in task:
        return first_red(task["ids"], task["patience"], task["observe"], tell)
    return survey(tree, task["selectors"], task["observe"])


def main() -> None:
    """What a task has told so far holds even if its fork dies."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def tell(**fields: Any) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        tell(problem=DIED, green=0)
        if not (fork := os.fork()):
            tell(**perform(json.loads(line), tell))
            sys.exit()
        tell(status=os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))


if __name__ == "__main__":
    main()
