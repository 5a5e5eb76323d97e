"""The arguments that `run` and `list` share, and the cases that they come to."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from specparity.harness.commands.run.failed import red_cases
from specparity.harness.core.case_id import Suites
from specparity.harness.core.options import add_flags, options_from
from specparity.harness.reports import store
from specparity.harness.reports.records import Report, Shard
from specparity.harness.selection.changed import changed_cases
from specparity.harness.selection.comments import CHANGED, FAILED
from specparity.harness.selection.selectors import Catalogue, Selection, named_groups
from specparity.harness.selection.shards import digest, parse_shard, take_shard

_FOR_REAL_CHECKPOINTS = (
    "test_tree_parity.py::test_speculation_matches_plain",
    "test_tree_parity.py::test_tree_matches_chain",
)
"""What runs by default with `--model` on the reference engine, where a case takes a hundred times as long."""


@dataclass(frozen=True)
class ChosenCases:
    ids: tuple[str, ...]
    problems: tuple[str, ...]
    shard: Shard | None
    previous: Report | None
    """The earlier report, without the cases that were not selected, so that those do not count as vanished."""
    catalogue: Catalogue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("which cases").add_argument
    add("selectors", nargs="*", default=[], metavar="SELECTOR", help="a file, test, case id, glob, group or comment")
    add("--changed", action="store_true", help="the cases that this branch's changes can affect")
    add("--since", metavar="REF", help="the base for --changed (default: the main branch)")
    add("--failed", type=Path, metavar="REPORT", help="the cases that were red or not run in a report")
    add("--previous", type=Path, metavar="REPORT", help="an earlier report: balances shards, and changes are shown")
    add("--shard", metavar="I/N", help="the I-th of N parts, from 1")
    add("--groups", type=Path, metavar="FILE", help="where the named groups are (default: pyproject.toml)")
    suites = "your own suites in place of ours; with `--suites bundled` too, beside them"
    add("--suites", type=Path, action="append", default=[], metavar="DIR", help=suites)
    add_flags(parser.add_argument_group("what is judged").add_argument)


def _on_real_checkpoints(args: argparse.Namespace) -> bool:
    options = options_from(args)
    return bool(options.model) and not (options.outside or options.full) and Suites.named(args.suites) == Suites()


def configured(args: argparse.Namespace) -> argparse.Namespace:
    """The arguments, with the selectors and the waivers that a configuration file names."""
    if args.config is None:
        return args
    from specparity.harness.drivers.served.config import load_config

    config = load_config(options_from(args))
    chosen = args.selectors or args.changed or args.failed or not config.only_required
    added = {
        "selectors": args.selectors if chosen else list(config.require),
        "require": [*getattr(args, "require", ()), *config.require],
        "waivers": getattr(args, "waivers", None) or config.waivers,
        "server_axes": config.axes,
    }
    return argparse.Namespace(**vars(args) | added)


def choose(args: argparse.Namespace, ids: Sequence[str], *, to_run: bool = False) -> ChosenCases:
    previous = store.load(args.previous) if args.previous else None
    failed = store.load(args.failed) if args.failed else previous
    selectors = [*args.selectors, *(flag for flag, given in ((CHANGED, args.changed), (FAILED, args.failed)) if given)]
    if not selectors and _on_real_checkpoints(args):
        selectors = list(_FOR_REAL_CHECKPOINTS[: 2 if args.draft else 1])
    groups = {
        **(named_groups(ids, args.groups) if selectors or getattr(args, "require", None) else {}),
        CHANGED: lambda: changed_cases(ids, Suites.named(args.suites).folder.resolve(), args.since),
        FAILED: lambda: red_cases(failed, ids, options_from(args) if to_run else None),
    }
    catalogue = Catalogue(ids, groups)
    selection = catalogue.select(selectors) if selectors else Selection(tuple(ids))
    chosen, shard = selection.ids, None
    if args.shard is not None:
        shard = Shard(*parse_shard(args.shard), digest(chosen))
        seconds = {case.id: case.seconds for case in previous.cases} if previous else {}
        chosen = take_shard(chosen, shard.index, shard.count, seconds, getattr(args, "server_axes", ()))
    if previous:
        left_out = set(ids) - set(chosen)
        previous = replace(previous, cases=tuple(case for case in previous.cases if case.id not in left_out))
    return ChosenCases(chosen, selection.problems, shard, previous, catalogue)
