"""Compare two reports, and fail on any regression."""

import argparse
from itertools import groupby
from pathlib import Path

from specparity.engine.errors import insist
from specparity.harness.core.text import counted
from specparity.harness.core.verdicts import Status
from specparity.harness.reports import store
from specparity.harness.reports.compare import ACCEPTED, compare
from specparity.harness.reports.records import Report
from specparity.harness.selection.selectors import Catalogue, named_groups

SHOWN_OF_A_KIND = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a report's folder, or its report.json")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every change")
    parser.add_argument(
        "--accept-outputs",
        action="append",
        default=[],
        metavar="SELECTOR",
        help="cases whose outputs were changed on purpose; repeats",
    )


def _accepted(selectors: list[str], report: Report) -> set[str]:
    if not selectors:
        return set()
    ids = [case.id for case in report.cases]
    selection = Catalogue(ids, named_groups(ids)).select(selectors)
    insist(not selection.problems, f"--accept-outputs: {'; '.join(selection.problems)}")
    return set(selection.ids)


def main(args: argparse.Namespace) -> int:
    old, new = store.load(args.old), store.load(args.new)
    changes = compare(old, new, _accepted(args.accept_outputs, new))
    for kind, group in groupby(changes, lambda change: change.kind):
        lines = [str(change) for change in group]
        hidden = 0 if args.verbose else max(0, len(lines) - SHOWN_OF_A_KIND)
        print(*lines[: len(lines) - hidden], sep="\n")
        if hidden:
            print(f"{kind}: {hidden:,} more")
    regressions = sum(change.regression for change in changes)
    shared = len({case.label for case in old.cases} & {case.label for case in new.cases})
    totals = [counted(regressions, "regression"), f"{counted(shared, 'case')} in both reports"]
    if args.accept_outputs:
        totals.insert(1, f"{counted(sum(change.kind.startswith(ACCEPTED) for change in changes), 'change')} accepted")
    print("; ".join(totals))
    return Status.FAILED if regressions else Status.OK if shared else Status.UNDECIDED
