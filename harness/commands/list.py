"""Print the selected case ids, one a line."""

import argparse
import sys

from specparity.harness.commands.run import choosing
from specparity.harness.core.case_id import Suites
from specparity.harness.core.options import options_from
from specparity.harness.core.text import for_log, one_line
from specparity.harness.core.verdicts import Status
from specparity.harness.reports.records import Report

add_arguments = choosing.add_arguments


def main(args: argparse.Namespace) -> int:
    from specparity.harness.plugin.runner import collect

    ids, broken = collect(options_from(args), Suites.named(args.suites), to_run=False)
    choice = choosing.choose(choosing.configured(args), ids)
    for id in choice.ids:
        print(id)
    for case in broken:
        print(for_log(f"specparity: {case.id} {case.reason}:\n{case.detail}"), file=sys.stderr)
    for problem in choice.problems or ([] if choice.ids else ["the selection is empty"]):
        print(f"specparity: {one_line(problem)}", file=sys.stderr)
    if broken or choice.problems:
        return Report(cases=tuple(broken), problems=choice.problems).status
    return Status.OK if choice.ids else Status.UNDECIDED
