"""Plant known bugs in the reference engine, and say what catches each."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from specparity.engine.errors import insist
from specparity.engine.settings import BACKENDS, DEVICES, DTYPES
from specparity.harness.commands.faults import results
from specparity.harness.core import hardware
from specparity.harness.core.options import Options, add_flags
from specparity.harness.core.verdicts import Status
from specparity.harness.faults.definition import Fault
from specparity.harness.faults.planting import catalogue, named
from specparity.harness.selection.selectors import Catalogue, named_groups


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="faults or harmless changes (default: all)")
    add("--list", action="store_true", help="describe them and plant nothing")
    add("--full", action="store_true", help="run every case against each one alone, and measure token equality")
    add("--cases", action="append", default=[], metavar="SELECTOR", help="only these cases; repeats")
    add("--report", type=Path, metavar="DIR", help="write faults.json there")
    add("--device", choices=DEVICES, default="cpu", help="where the engine computes")
    add("--dtype", choices=DTYPES, help="the engine's number format")
    add("--backend", choices=BACKENDS, help="the engine's kernels")
    add_flags(add, only=("observe",))
    add("-n", "--workers", type=int, metavar="N", help="worker processes (default: the cores, up to 16 a GPU)")


def _show(lines: Iterable[str]) -> None:
    print(*lines, sep="\n", flush=True)


def _case_ids(options: Options, selectors: list[str]) -> tuple[str, ...]:
    from specparity.harness.plugin.runner import collect

    ids, broken = collect(options)
    insist(not broken, f"{', '.join(case.id for case in broken)} cannot be collected; `specparity run` says why")
    if not selectors:
        return tuple(ids)
    selection = Catalogue(ids, named_groups(ids)).select(selectors)
    insist(not selection.problems, f"--cases: {'; '.join(selection.problems)}")
    insist(selection.ids, "--cases selects no case")
    return selection.ids


def main(args: argparse.Namespace) -> int:
    changes = named(args.names or catalogue())
    if args.list:
        _show(map(results.entry, changes))
        return Status.OK
    insist(
        0 <= (args.workers or 0) <= hardware.MOST_WORKERS,
        f"--workers {args.workers} is not from 0 to {hardware.MOST_WORKERS}",
    )
    if args.device == "cuda" and not hardware.gpus():
        print(f"specparity: --device cuda: {hardware.NO_GPU}", file=sys.stderr)
        return Status.UNDECIDED
    from specparity.harness.commands.faults import search
    from specparity.harness.plugin.runner import Job

    options = Options(
        device=args.device, dtype=args.dtype, backend=args.backend, observe=args.observe or Options.observe
    )
    workers = hardware.default_workers(args.device) if args.workers is None else args.workers
    job = Job(options, _case_ids(options, args.cases), workers=workers)
    if args.report:  # An unwritable folder is refused now, and a run that is killed leaves no earlier score.
        results.write(results.Score((), ()), args.report)
    faults = [change for change in changes if isinstance(change, Fault)]
    harmless = [change for change in changes if not isinstance(change, Fault)]
    find = search.all_catches if args.full else search.first_catches
    found, controls = find(job, faults, lambda result: _show(results.result_lines(result, options.observe))), []
    for together in filter(None, [[change] for change in harmless] if args.full else [harmless]):
        controls.append(search.control(job, together))
        _show(results.control_lines(controls[-1]))
    score = results.Score(found, controls, options.observe, options.dtype)
    if args.report:
        results.write(score, args.report)
    _show(["", *results.summary_lines(score)])
    return score.status
