"""Merge shards, or runs with different flags, into one report."""

import argparse
from pathlib import Path

from specparity.harness.core.text import one_line
from specparity.harness.reports import store, terminal
from specparity.harness.reports.merge import merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", type=Path, metavar="DIR", help="a report's folder, or its report.json")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write the merged report there")
    parser.add_argument("--previous", type=Path, metavar="REPORT", help="show the changes since this report")


def main(args: argparse.Namespace) -> int:
    report = merge([store.load(path) for path in args.reports])
    previous = store.load(args.previous) if args.previous else None
    if args.report:
        store.write(report, args.report, previous)
    print(*(f"bad input: {one_line(problem)}" for problem in report.problems), terminal.render(report), sep="\n")
    return report.status
