"""Print the selected case ids, one a line."""

import argparse
import sys

from specparity.harness.flags import options_from
from specparity.harness.reports.plain import for_log, one_line
from specparity.harness.reports.records import Report
from specparity.harness.selection import arguments
from specparity.harness.status import Status

add_arguments = arguments.add_arguments


def main(args: argparse.Namespace) -> int:
    from specparity.harness.runner import collect

    ids, broken = collect(options_from(args), args.suites, to_run=False)
    choice = arguments.choose(arguments.configured(args), ids)
    for id in choice.ids:
        print(id)
    for case in broken:
        print(for_log(f"specparity: {case.id} {case.reason}:\n{case.detail}"), file=sys.stderr)
    for problem in choice.problems or ["the selection is empty"] * (not choice.ids):
        print(f"specparity: {one_line(problem)}", file=sys.stderr)
    if broken or choice.problems:
        return Report(cases=tuple(broken), problems=choice.problems).status
    return Status.OK if choice.ids else Status.UNDECIDED
