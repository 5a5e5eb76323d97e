"""Run the suites on the reference engine, or on yours."""

import argparse
import os
import random
import sys
from dataclasses import replace
from pathlib import Path

from specparity.engine.errors import insist
from specparity.harness import hardware
from specparity.harness.flags import options_from
from specparity.harness.options import Options
from specparity.harness.reports import store, terminal
from specparity.harness.reports.plain import counted, one_line
from specparity.harness.reports.records import Report
from specparity.harness.selection import arguments
from specparity.harness.status import Status
from specparity.harness.waivers import read_waivers

MOST_WORKERS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_arguments(parser)
    add = parser.add_argument_group("how it runs").add_argument
    add("--require", action="append", default=[], metavar="SELECTOR", help="cases that may not be unsupported")
    add("--waivers", type=Path, metavar="FILE", help="known failures")
    add("--report", type=Path, metavar="DIR", help="write JSON, JUnit XML, Markdown and HTML there")
    add("-n", "--workers", type=int, metavar="N", help="worker processes (default: the cores, at most 8 a GPU)")
    add("--max-workers", type=int, default=MOST_WORKERS, metavar="N", help="a cap on that default")
    add("--tx", action="append", default=[], metavar="SPEC", help="an xdist gateway, such as ssh=HOST; repeats")
    add("-x", "--exitfirst", action="store_true", help="stop at the first red case")
    add("--shuffle", type=int, metavar="SEED", help="run the cases in a random order")
    add("-v", "--verbose", action="store_true", help="print every case's verdict")


def _missing_device(options: Options, args: argparse.Namespace) -> str | None:
    from specparity.harness.reports.provenance import version

    if options.device != "cuda" or args.tx:
        return None
    if not hardware.gpus():
        return hardware.NO_GPU
    return f"torch {version('torch')} is built without CUDA" if version("torch").endswith("+cpu") else None


def _workers(options: Options, args: argparse.Namespace, cases: int) -> int:
    """A real checkpoint is loaded once, and has every core to itself."""
    if args.workers is None:
        alone = options.outside or options.model
        return 0 if alone else min(hardware.default_workers(options.device), args.max_workers, cases)
    return min(int(args.workers), cases)


def _options(args: argparse.Namespace) -> Options:
    options = options_from(args)
    for flag, value in (("--workers", args.workers or 0), ("--max-workers", args.max_workers)):
        insist(0 <= value <= MOST_WORKERS, f"{flag} {value} is not from 0 to {MOST_WORKERS}")
    insist(not (options.outside and (args.workers or args.tx)), "an outside engine is judged without workers")
    if args.waivers:
        read_waivers(args.waivers)
    if args.report and options.outside and not options.logs:
        return replace(options, logs=args.report / "logs")
    return options


def _complain(problems: tuple[str, ...]) -> None:
    for problem in problems:
        print(f"specparity: {one_line(problem)}", file=sys.stderr)


def main(args: argparse.Namespace) -> int:
    from specparity.harness.reports.provenance import provenance
    from specparity.harness.runner import Job, collect, execute

    options = _options(args)
    if missing := _missing_device(options, args):
        _complain((f"--device cuda: {missing}",))
        return Status.UNDECIDED
    collected, broken = collect(options, args.suites)
    choice = arguments.choose(args, collected)
    required = choice.catalogue.select(args.require) if args.require else None
    problems = (*choice.problems, *(f"--require: {problem}" for problem in (required.problems if required else ())))
    _complain(problems)
    ids = choice.ids if args.shuffle is None else tuple(random.Random(args.shuffle).sample(choice.ids, len(choice.ids)))
    workers = _workers(options, args, len(ids))
    job = Job(
        options,
        ids,
        args.suites,
        required.ids if required else (),
        args.waivers,
        workers,
        tuple(args.tx),
        args.exitfirst,
    )
    environment = provenance(options) if args.report else {}
    environment |= {} if args.shuffle is None else {"shuffle": str(args.shuffle)}

    def save(report: Report) -> Report:
        whole = replace(
            report,
            cases=(*broken, *report.cases),
            environment={**environment, **report.environment},
            problems=(*problems, *report.problems),
            shard=choice.shard,
        )
        if args.report:
            store.write(whole, args.report, choice.previous)
        return whole

    # A run that is killed outright must not leave an earlier, green report in place.
    save(replace(execute(replace(job, ids=())), complete=False, not_run=ids))
    if not (options.outside or options.model):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # The same sums with and without workers.
    if ids:
        print(
            counted(len(ids), "case") + f" on {counted(workers, 'worker')}" * bool(workers and not args.tx), flush=True
        )
    progress = terminal.Progress(sys.stdout, len(ids), args.verbose)
    result = execute(job, progress, save)
    progress.close()
    report = save(result)
    _complain(result.problems)
    if report.cases or not report.problems:
        print(terminal.render(report))
    return report.status
