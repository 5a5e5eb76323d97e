"""Judge an engine on generated settings and scenarios, and save what fails."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from specparity.engine.errors import insist
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.options import OF_ITS_MODELS, OF_SERVERS, OF_THE_ENGINE, Options, add_flags, options_from
from specparity.harness.core.text import counted, one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import terminal
from specparity.harness.reports.records import Case, Report

if TYPE_CHECKING:
    from specparity.harness.commands.explore.explorer import ExploreLimits, Tally
    from specparity.harness.commands.explore.servers.hunter import Hunter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--minutes", type=float, default=1.0, metavar="N", help="how long to explore (default: 1)")
    add("--seed", type=int, default=0, metavar="S", help="decides the scenarios (default: 0)")
    add("--scenarios", type=int, metavar="N", help="stop after this many, if there is time left")
    add("--out", type=Path, default=Path("reports/replays"), metavar="DIR", help="for failures (default: %(default)s)")
    add("--shrink", type=float, metavar="SECONDS", help="to shrink a failure (default: 60, and 300 on a server)")
    add("--keep-going", action="store_true", help="go on after a failure, and save one for each cause")
    add("--waivers", type=Path, metavar="FILE", help="on a server: known bugs, which do not stop it")
    add("--known", type=Path, metavar="DIR", help="on a server: an earlier run's --out, whose findings are not new")
    add_flags(add, only=(*OF_THE_ENGINE, *OF_ITS_MODELS, *OF_SERVERS))


def _headline(tally: Tally, seconds: float) -> str:
    return (
        f"{counted(tally.scenarios, 'scenario')} in {seconds:.0f} s ({time.process_time():.0f} s of CPU): "
        f"{tally.causes.total():,} failed; {counted(tally.tokens, 'token')} compared"
    )


def _hunter(
    stack: ExitStack, args: argparse.Namespace, options: Options, limits: ExploreLimits, show: Callable[[Case], None]
) -> Hunter:
    """The files are read first, so that a bad one does not cost the start of a server."""
    from specparity.harness.commands.explore import session
    from specparity.harness.commands.explore.servers.hunter import Hunter
    from specparity.harness.commands.explore.servers.known import waived
    from specparity.harness.drivers.served.config import load_config
    from specparity.harness.judging.server_player import ServerPlayer
    from specparity.harness.judging.trial import find_replay_files, load_trial

    config = load_config(options)
    insist(not config.in_turn, "explore needs both servers up at once; in place of in_turn, use a recording")
    known = list(waived(path)) if (path := args.waivers or config.waivers) else []
    insist(args.known is None or args.known.is_dir(), f"--known {args.known} is not a folder")
    earlier = find_replay_files([args.known], may_be_empty=True) if args.known else []
    trials = [(path, load_trial(path)) for path in earlier]
    hunter = Hunter(ServerPlayer(stack.enter_context(session.opened(options)), options), options, limits, show)
    hunter.known += known
    hunter.recall(trials)
    return hunter


def main(args: argparse.Namespace) -> int:
    started, progress = time.monotonic(), terminal.Progress(sys.stdout)
    options = options_from(args)
    insist(0 < args.minutes < math.inf, f"--minutes {args.minutes} is not a positive number")
    insist(0 <= (args.shrink or 0) < math.inf, f"--shrink {args.shrink} is not a number of seconds")
    insist(args.scenarios is None or args.scenarios > 0, f"--scenarios {args.scenarios} is not a positive number")
    for name in ("waivers", "known", *OF_ITS_MODELS):
        insist(options.outside or not getattr(args, name), f"--{name} is for exploring another engine: name one")

    from specparity.harness.commands.explore import session
    from specparity.harness.commands.explore.explorer import ExploreLimits, Explorer
    from specparity.harness.judging import narrowing, server_narrowing
    from specparity.harness.judging.trial import check_writable

    def log(tally: Tally) -> None:
        if args.keep_going or not tally.causes:
            progress.status(_headline(tally, time.monotonic() - started))

    def show(case: Case) -> None:
        progress.write(terminal.render_causes(Report((case,))) + "\n\n")

    check_writable(args.out)
    if not (options.outside or session.has_device(options.device)):
        print(f"specparity: --device {options.device}: torch sees no GPU", file=sys.stderr)
        return Status.UNDECIDED
    shrink = (server_narrowing if options.outside else narrowing).SECONDS if args.shrink is None else args.shrink
    limits = ExploreLimits(args.scenarios, shrink, args.keep_going, args.out)
    with ExitStack() as stack:
        explorer = (
            _hunter(stack, args, options, limits, show)
            if options.outside
            else Explorer(stack.enter_context(session.opened(options)), limits, show)
        )
        status = Status.OK
        try:
            explorer.explore(started + 60 * args.minutes, log)
        except KeyboardInterrupt:
            print("specparity: interrupted", file=sys.stderr)
            status = Status.UNDECIDED
    progress.close()
    tally = explorer.tally
    if (tally.tokens or options.outside) and (args.keep_going or not tally.causes):
        print(*explorer.coverage(), sep="\n")
    speculated = tally.exercised[Evidence.ACCEPTED_DRAFTS] or (options.assume_speculation and tally.tokens)
    if tally.cut_short or (options.outside and not (tally.causes or speculated)):
        print(f"specparity: {tally.cut_short or 'no scenario that was judged had an accepted draft'}", file=sys.stderr)
        status = Status.UNDECIDED
    for cause, count in tally.causes.items():
        print(one_line(f"failed in {counted(count, 'scenario')}: {cause}"))
    print(_headline(tally, time.monotonic() - started))
    return Status.FAILED if tally.causes else status
