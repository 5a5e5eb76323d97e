"""Judge the reference engine on generated settings and scenarios, and save what fails."""

from __future__ import annotations

import argparse
import math
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from specparity.engine.errors import insist
from specparity.harness.core.options import OF_THE_ENGINE, add_flags, options_from
from specparity.harness.core.text import counted, one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import terminal
from specparity.harness.reports.records import Case, Report

if TYPE_CHECKING:
    from specparity.harness.commands.explore.explorer import Explorer, Tally


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--minutes", type=float, default=1.0, metavar="N", help="how long to explore (default: 1)")
    add("--seed", type=int, default=0, metavar="S", help="decides the scenarios (default: 0)")
    add("--scenarios", type=int, metavar="N", help="stop after this many, if there is time left")
    add("--out", type=Path, default=Path("reports/replays"), metavar="DIR", help="for failures (default: %(default)s)")
    add("--shrink", type=float, default=60.0, metavar="SECONDS", help="further time to shrink a failure (default: 60)")
    add("--keep-going", action="store_true", help="go on after a failure, and save one for each cause")
    add_flags(add, only=OF_THE_ENGINE)


def _coverage(explorer: Explorer) -> Iterator[str]:
    tally, steering = explorer.tally, explorer.steering
    for name, counts in tally.axes.items():
        yield f"{name}: " + ", ".join(f"{value} ({count:,})" for value, count in counts.most_common())
    yield "scenarios with:"
    yield from (f"{count:>8,}  {name}" for name, count in tally.exercised.most_common())
    yield "scenarios with a request that:"
    yield from (f"{count:>8,}  {name}" for name, count in steering.histories.most_common())
    yield f"{counted(len(steering.reached), 'combination')} of such a history with up to two features"
    if never := tally.not_exercised(explorer.subject.options.observe):
        yield textwrap.fill("never exercised: " + "; ".join(never), 120, subsequent_indent="  ")
    if tally.unjudged:
        yield f"not judged: {counted(tally.unjudged, 'scenario')} in which a near-tie in routing explains a difference"


def _headline(tally: Tally, seconds: float) -> str:
    return (
        f"{counted(tally.scenarios, 'scenario')} in {seconds:.0f} s ({time.process_time():.0f} s of CPU): "
        f"{tally.causes.total():,} failed; {counted(tally.tokens, 'token')} compared"
    )


def main(args: argparse.Namespace) -> int:
    started, progress = time.monotonic(), terminal.Progress(sys.stdout)
    options = options_from(args)
    insist(0 < args.minutes < math.inf, f"--minutes {args.minutes} is not a positive number")
    insist(0 <= args.shrink < math.inf, f"--shrink {args.shrink} is not a number of seconds")
    insist(args.scenarios is None or args.scenarios > 0, f"--scenarios {args.scenarios} is not a positive number")

    from specparity.harness.commands.explore import session
    from specparity.harness.commands.explore.explorer import ExploreLimits, Explorer
    from specparity.harness.judging.trial import check_writable

    def log(tally: Tally) -> None:
        if args.keep_going or not tally.causes:
            progress.status(_headline(tally, time.monotonic() - started))

    def show(case: Case) -> None:
        progress.write(terminal.render_causes(Report((case,))) + "\n\n")

    check_writable(args.out)
    if not session.has_device(options.device):
        print(f"specparity: --device {options.device}: torch sees no GPU", file=sys.stderr)
        return Status.UNDECIDED
    with session.opened(options) as subject:
        explorer = Explorer(subject, ExploreLimits(args.scenarios, args.shrink, args.keep_going, args.out), show)
        status = Status.OK
        try:
            explorer.explore(started + 60 * args.minutes, log)
        except KeyboardInterrupt:
            print("specparity: interrupted", file=sys.stderr)
            status = Status.UNDECIDED
    progress.close()
    tally = explorer.tally
    if tally.tokens and (args.keep_going or not tally.causes):
        print(*_coverage(explorer), sep="\n")
    for cause, count in tally.causes.items():
        print(one_line(f"failed in {counted(count, 'scenario')}: {cause}"))
    print(_headline(tally, time.monotonic() - started))
    return Status.FAILED if tally.causes else status
