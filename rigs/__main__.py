"""Start real engines, judge them, and check that each set-up gets the verdict that it must."""

import argparse
import os
import sys
from fnmatch import fnmatch
from pathlib import Path

from rigs import heads, llamacpp, mlx, releases
from rigs.cpu import trials as cpu
from rigs.kit import DEFAULT_FOLDER, Kit
from rigs.trial import Runner, Unexpected


def main() -> int:
    trials = [*llamacpp.trials(), *releases.trials(), *heads.trials(), *mlx.trials(), *cpu.trials()]
    parser = argparse.ArgumentParser(prog="python -m rigs", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="rigs, or globs such as '*'; default: a few for each engine"
    )
    parser.add_argument("--short", action="store_true", help="a few rigs, in their expected cases")
    parser.add_argument(
        "--expected-only", action="store_true", help="run only the cases in which a verdict is expected"
    )
    parser.add_argument("--list", action="store_true", help="print the rigs' names")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where engines and models are kept")
    parser.add_argument("--report", type=Path, default=Path("reports/engines"), help="where each run's report goes")
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 8), help="for each engine")
    args = parser.parse_args()
    for name in args.names:
        if not any(fnmatch(trial.name, name) for trial in trials):
            parser.error(f"no rig is named {name}; see --list")
    named = [trial for trial in trials if any(fnmatch(trial.name, name) for name in args.names or ["*"])]
    if not (args.names or args.list):
        named = [trial for trial in named if trial.short or trial.default]
    chosen = [trial for trial in named if trial.short or not args.short]
    if not chosen:
        parser.error("none of these rigs is part of --short")
    unexpected = 0
    for trial in chosen:
        print(trial.name, flush=True)
        if args.list:
            continue
        runner = Runner(Kit(args.folder, args.threads), args.report / trial.name, args.expected_only or args.short)
        try:
            trial.check(runner)
        except Unexpected as error:
            unexpected += 1
            print(f"  UNEXPECTED: {error}; see {runner.reports}", flush=True)
    if not args.list:
        print(f"{len(chosen) - unexpected} of {len(chosen)} rigs went as they must")
    return int(unexpected > 0)


if __name__ == "__main__":
    sys.exit(main())
