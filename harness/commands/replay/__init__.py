"""Run saved failures again, as regression cases."""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.harness.core.options import (
    OF_ITS_MODELS,
    OF_SERVERS,
    OF_THE_ENGINE,
    add_flags,
    as_public_flags,
    options_from,
)
from specparity.harness.core.text import one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import store, terminal
from specparity.harness.reports.records import Report

_NUMERICS = ("device", "dtype", "backend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="FILE_OR_FOLDER", help="replay files, or folders of them")
    add("--report", type=Path, metavar="DIR", help="write JSON, JUnit XML, Markdown and HTML there")
    add("-v", "--verbose", action="store_true", help="print every case's verdict")
    add_flags(add, only=("narrow", "narrow_to", *OF_THE_ENGINE, *OF_ITS_MODELS, *OF_SERVERS))


def main(args: argparse.Namespace) -> int:
    from specparity.harness.judging.trial import find_replay_files, load_trial
    from specparity.harness.reports.provenance import provenance

    earlier = store.outdate(args.report) if args.report else Report()
    started, options = time.monotonic(), options_from(args)
    report = Report(environment=provenance(options) if args.report else {}, flags=as_public_flags(options))

    def save(complete: bool) -> Report:
        whole = replace(report, complete=complete, seconds=round(time.monotonic() - started, 2))
        if args.report:
            store.write(store.to_keep(whole, earlier), args.report)
        return whole

    def refuse(error: InputError) -> None:
        """One bad file does not keep the others from being judged."""
        nonlocal report
        report = replace(report, problems=(*report.problems, str(error)))
        print(f"specparity: {one_line(str(error))}", file=sys.stderr)

    save(complete=False)  # A run that is killed leaves a report too.
    trials = {}
    for path in find_replay_files(args.paths):
        try:
            trials[path] = load_trial(path)
        except InputError as error:
            refuse(error)
    if not trials:
        return save(complete=True).status

    from specparity.harness.commands.explore import session
    from specparity.harness.commands.replay.replayer import Replayer, ServerReplayer

    if not (options.outside or session.has_device(options.device)):
        print(f"specparity: --device {options.device}: torch sees no GPU", file=sys.stderr)
        return Status.UNDECIDED
    progress = terminal.Progress(sys.stdout, len(trials), args.verbose)
    # The replayer narrows a whole trial, so the case runner is not asked to narrow each run of it.
    with session.opened(replace(options, narrow=False, narrow_to=None)) as subject:
        given = [name for name in _NUMERICS if args.device or getattr(args, name)]
        overrides = {name: getattr(subject.settings, name) for name in (*given, "attention")}
        replayer = (ServerReplayer if options.outside else Replayer)(subject, options, overrides)
        try:
            for path, trial in trials.items():
                try:
                    report = replace(report, cases=(*report.cases, replayer.case(path, trial)))
                    progress(report.cases[-1])
                except InputError as error:
                    refuse(error)
        except KeyboardInterrupt:
            save(complete=False)
            raise
    progress.close()
    report = save(complete=True)
    if report.cases:
        print(terminal.render(report))
    return report.status
