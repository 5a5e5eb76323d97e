"""Run the suites on the reference engine, or on yours."""

import argparse
import random
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from specparity.engine.errors import insist
from specparity.harness.commands.run import choosing
from specparity.harness.core import hardware
from specparity.harness.core.case_id import Suites
from specparity.harness.core.options import Options, as_public_flags, options_from
from specparity.harness.core.text import counted, one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import store, terminal
from specparity.harness.reports.provenance import provenance, version
from specparity.harness.reports.records import Report
from specparity.harness.reports.waivers import read_waivers
from specparity.harness.selection.selectors import Selection

if TYPE_CHECKING:
    from specparity.harness.plugin.runner import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser)
    add = parser.add_argument_group("how it runs").add_argument
    add("--require", action="append", default=[], metavar="SELECTOR", help="cases that may not be unsupported")
    add("--waivers", type=Path, metavar="FILE", help="known failures")
    add("--report", type=Path, metavar="DIR", help="write JSON, JUnit XML, Markdown and HTML there")
    add("-n", "--workers", type=int, metavar="N", help="worker processes (default: the cores, up to 16 a GPU)")
    add("--max-workers", type=int, default=hardware.MOST_WORKERS, metavar="N", help="a cap on that default")
    add("--tx", action="append", default=[], metavar="SPEC", help="an xdist gateway, such as ssh=HOST; repeats")
    add("-x", "--exitfirst", action="store_true", help="stop at the first red case")
    add("--shuffle", type=int, metavar="SEED", help="run the cases in a random order")
    add("-v", "--verbose", action="store_true", help="print every case's verdict")


def _missing_device(options: Options, args: argparse.Namespace) -> str | None:
    if options.device != "cuda" or args.tx:
        return None
    if not hardware.gpus():
        return hardware.NO_GPU
    return f"torch {version('torch')} is built without CUDA" if version("torch").endswith("+cpu") else None


def _workers(options: Options, args: argparse.Namespace, cases: int) -> int:
    """The number of workers. By default a server or a real checkpoint gets none, so that it is loaded only once."""
    if args.workers is None:
        alone = options.outside or options.model
        return 0 if alone else min(hardware.default_workers(options.device), args.max_workers, cases)
    return min(int(args.workers), cases)


def _check(args: argparse.Namespace, options: Options) -> None:
    for flag, value in (("--workers", args.workers or 0), ("--max-workers", args.max_workers)):
        insist(0 <= value <= hardware.MOST_WORKERS, f"{flag} {value} is not from 0 to {hardware.MOST_WORKERS}")
    insist(not (options.outside and (args.workers or args.tx)), "an outside engine is judged without workers")
    if args.waivers:
        read_waivers(args.waivers)


def _options(args: argparse.Namespace) -> Options:
    options = options_from(args)
    if args.report and options.outside and not options.logs:
        return replace(options, logs=args.report / "logs")
    return options


def _complain(problems: tuple[str, ...]) -> None:
    for problem in problems:
        print(f"specparity: {one_line(problem)}", file=sys.stderr)


@dataclass(frozen=True)
class _Writer:
    """Completes a run's report with what was known before its first case, and writes it."""

    folder: Path | None
    before: Report
    earlier: Report
    """What the folder held."""
    previous: Report | None = None

    def __call__(self, run: Report) -> Report:
        whole = replace(
            self.before,
            cases=(*self.before.cases, *run.cases),
            environment={**self.before.environment, **run.environment},
            problems=(*self.before.problems, *run.problems),
            complete=run.complete,
            not_run=run.not_run,
            seconds=run.seconds,
        )
        if self.folder:
            store.write(store.to_keep(whole, self.earlier), self.folder, self.previous)
        return whole


def _plan(args: argparse.Namespace, options: Options, write: _Writer) -> tuple["Job", _Writer]:
    from specparity.harness.plugin.runner import Job, collect

    args = choosing.configured(args)
    _check(args, options)
    collected, broken = collect(options, Suites.named(args.suites))
    choice = choosing.choose(args, collected, to_run=True)
    required = choice.catalogue.select(args.require) if args.require else Selection(())
    problems = (*choice.problems, *(f"--require: {problem}" for problem in required.problems))
    ids = choice.ids if args.shuffle is None else tuple(random.Random(args.shuffle).sample(choice.ids, len(choice.ids)))
    workers = _workers(options, args, len(ids))
    job = Job(
        options, ids, Suites.named(args.suites), required.ids, args.waivers, workers, tuple(args.tx), args.exitfirst
    )
    before = replace(write.before, cases=tuple(broken), problems=problems, shard=choice.shard)
    return job, replace(write, before=before, previous=choice.previous)


def _run(job: "Job", write: _Writer, verbose: bool) -> Status:
    from specparity.harness.plugin.runner import execute

    _complain(write.before.problems)
    if job.ids:
        local = f" on {counted(job.workers, 'worker')}" if job.workers and not job.gateways else ""
        print(counted(len(job.ids), "case") + local, flush=True)
    progress = terminal.Progress(sys.stdout, len(job.ids), verbose)
    result = execute(job, progress, write)
    progress.close()
    report = write(result)
    _complain(result.problems)
    if report.cases or not report.problems:
        print(terminal.render(report))
    return report.status


def main(args: argparse.Namespace) -> int:
    earlier = store.outdate(args.report) if args.report else Report()
    options = _options(args)
    environment = provenance(options) if args.report else {}
    environment |= {} if args.shuffle is None else {"shuffle": str(args.shuffle)}
    before = Report(environment=environment, flags=as_public_flags(options), outside=options.outside)
    write = _Writer(args.report, before, earlier)
    if missing := _missing_device(options, args):
        _complain((f"--device cuda: {missing}",))
        return write(Report(complete=False)).status
    job, write = _plan(args, options, write)
    write(Report(complete=False, not_run=job.ids))
    return _run(job, write, args.verbose)
