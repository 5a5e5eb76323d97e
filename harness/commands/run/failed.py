"""The red cases of an earlier report, for a run that judges what that report judged.

A report's flags are only compared, never adopted: they can name code to import, commands to start and hosts to call.
"""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from specparity.engine.errors import InputError
from specparity.harness.core.options import Options, as_public_flags
from specparity.harness.core.text import one_line
from specparity.harness.reports.records import RED, Report

_FREE = ("--timeout", "--narrow", "--narrow-to", "--allow-flush", "--assume-speculation")
_ADDRESSES = ("--baseline", "--candidate")
"""Flags whose value may differ from the report's, since a mended server may listen elsewhere."""
_FILES = ("--config", "--recording", "--prompts")
"""Flags that are compared by file name, since their paths change with the working directory."""


def _judged(flags: Iterable[str]) -> set[tuple[str, str]]:
    found = set()
    for flag in flags:
        name, _, value = flag.partition("=")
        if name not in _FREE:
            found.add((name, "" if name in _ADDRESSES else PurePath(value).name if name in _FILES else value))
    return found


def _other_files(theirs: Iterable[str], ours: Iterable[str]) -> bool:
    """Whether a flag names different files in the two runs. That is known only if both exist from here."""
    paths = [
        {name: Path(value) for name, _, value in (flag.partition("=") for flag in flags) if name in _FILES}
        for flags in (theirs, ours)
    ]
    pairs = ((paths[0][name], paths[1][name]) for name in paths[0].keys() & paths[1].keys())
    return any(os.path.exists(old) and new.exists() and not old.samefile(new) for old, new in pairs)


def _red_by_flags(report: Report) -> dict[tuple[str, ...], set[str]]:
    """The red cases by the flags that they ran with. A merged report holds several runs."""
    red = {cell: set(report.not_run) for cell in [case.cell for case in report.cases] or [""]}
    for case in report.cases:
        if case.verdict in RED:
            red[case.cell].add(case.id)
    return {(*report.flags, *filter(None, re.split(" (?=--[a-z])", cell))): ids for cell, ids in red.items() if ids}


def _shown(flags: Sequence[str]) -> str:
    return shlex.join(flags) or "no flag"


def red_cases(report: Report | None, catalogue: Sequence[str], options: Options | None) -> set[str]:
    """The report's red cases. `options` must match the report's flags, and are None when only listing."""
    if report is None:
        raise InputError("rerunning the failed cases needs an earlier report: give --previous REPORT")
    runs = _red_by_flags(report)
    if options and runs:
        ours = as_public_flags(options)
        others = [flags for flags in runs if _judged(flags) != _judged(ours) or _other_files(flags, ours)]
        if len(others) == len(runs):
            raise InputError(
                f"the report's red cases ran with {', or with '.join(map(_shown, others))}, and this run has "
                f"{_shown(ours)}; give the same flags to rerun them"
            )
        for flags in others:
            print(one_line(f"specparity: not rerun: the red cases that ran with {_shown(flags)}"), file=sys.stderr)
            del runs[flags]
    red = {id for ids in runs.values() for id in ids}
    # An id without a test is a file that could not be collected.
    found = {id for id in catalogue if id in red or id.partition("::")[0] in red}
    if lost := sorted(id for id in red - found if "::" in id):
        raise InputError(f"{lost[0]} is red in the report, but is not a case here; that run had {_shown(report.flags)}")
    return found
