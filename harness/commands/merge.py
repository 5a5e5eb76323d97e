"""Merge shards, or runs with different flags, into one report."""

import argparse
from pathlib import Path

from specparity.engine.errors import InputError
from specparity.harness.reports import store, terminal
from specparity.harness.reports.merge import merge
from specparity.harness.reports.plain import one_line
from specparity.harness.reports.records import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="DIR", help="a report's folder, or its report.json")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write the merged report there")
    parser.add_argument("--previous", type=Path, metavar="REPORT", help="show the changes since this report")


def _holds_an_input(args: argparse.Namespace) -> bool:
    inputs = {path.resolve() for path in (*args.reports, args.previous) if path}
    return bool(inputs & {args.report.resolve(), args.report.resolve() / store.FILE_NAME})


def main(args: argparse.Namespace) -> int:
    try:
        report = merge([store.load(path) for path in args.reports])
        previous = store.load(args.previous) if args.previous else None
    except InputError as error:
        if args.report and not _holds_an_input(args):  # A lost shard must not leave an earlier, green report.
            store.write(Report(problems=(str(error),), complete=False), args.report)
        raise
    if args.report:
        store.write(report, args.report, previous)
    print(*(f"bad input: {one_line(problem)}" for problem in report.problems), terminal.render(report), sep="\n")
    return report.status
