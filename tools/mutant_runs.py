"""Runs cases on a throwaway copy of the package. `tools.mutants` starts it, with that copy first on the path."""

import faulthandler
import json
import resource
import sys
from pathlib import Path
from typing import Any

import coverage

_MOST_MEMORY = 16 << 30
"""A mutated size must not take the machine down."""


def survey(tree: Path, selectors: list[str]) -> dict[str, Any]:
    """Runs the clean engine, and notes each case's time and the cases that reach each line."""
    from specparity.harness.options import Options
    from specparity.harness.reports.records import RED
    from specparity.harness.runner import Job, collect, execute
    from specparity.harness.selection.selectors import Catalogue

    ids, broken = collect(Options())
    selection = Catalogue(ids).select(selectors or ["*"])
    if problems := (*selection.problems, *(f"{case.id} cannot be collected" for case in broken)):
        return {"problem": problems[0]}
    tracer = coverage.Coverage(data_file=None, config_file=False, include=[f"{tree}/engine/*", f"{tree}/kernels/*"])
    upcoming = iter(selection.ids)

    def begin_next_case(*_: object) -> None:
        tracer.switch_context(next(upcoming, ""))

    with tracer.collect():
        begin_next_case()
        report = execute(Job(Options(), selection.ids), begin_next_case)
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
    return {"seconds": {case.id: case.seconds for case in report.cases}, "reach": reach}


def first_red(ids: list[str], patience: float) -> dict[str, Any]:
    """The process ends itself when a case takes longer than `patience`."""

    def rewind(*_: object) -> None:
        faulthandler.dump_traceback_later(patience, exit=True, file=sys.__stderr__ or 2)

    rewind()
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    from specparity.harness.options import Options
    from specparity.harness.reports.records import RED
    from specparity.harness.runner import Job, execute

    report = execute(Job(Options(), tuple(ids), stop_at_first=True), rewind)
    reds = [f"{case.verdict} in {case.id}" for case in report.cases if case.verdict in RED]
    reds += [f"refused: {problem}" for problem in report.problems]
    if not reds and not report.complete:
        raise KeyboardInterrupt  # A run that was cut short says nothing of its mutant.
    return {"killed_by": next(iter(reds), None)}


if __name__ == "__main__":
    task = json.load(sys.stdin)
    print(json.dumps(first_red(**task) if "ids" in task else survey(Path(task["tree"]), task["selectors"])))
