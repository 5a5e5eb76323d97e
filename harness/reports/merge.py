"""Shards, and runs with different flags, into one report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from specparity.engine.errors import insist
from specparity.harness.reports.records import Report
from specparity.harness.selection.shards import digest

_MUST_AGREE = ("commit", "specparity", "source_hash", "models_hash", "goldens_hash")


def _values(reports: Sequence[Report], name: str) -> list[str]:
    return list(dict.fromkeys(report.environment[name] for report in reports if name in report.environment))


def _check_shards(reports: Sequence[Report], cell: str) -> None:
    """Refuses reports with the same flags unless they hold each case of their selection exactly once."""
    where = f" with {cell}" if cell else ""
    shards = [report.shard for report in reports if report.shard]
    ids = Counter(id for report in reports for id in (*(case.id for case in report.cases), *report.not_run))
    if shards:
        insist(len(shards) == len(reports), f"some reports{where} are shards and some are whole runs")
        splits = {(shard.count, shard.selection) for shard in shards}
        insist(len(splits) == 1, f"the shards{where} come from different selections or shard counts")
        indices = Counter(shard.index for shard in shards)
        for index in range(1, shards[0].count + 1):
            fault = "given twice" if indices[index] else "missing"
            insist(indices[index] == 1, f"shard {index}/{shards[0].count}{where} is {fault}")
    # An id without a test is a file that could not be collected, which every shard reports.
    cases = [id for id in ids if "::" in id]
    doubled = next((id for id in cases if ids[id] > 1), None)
    insist(doubled is None, f"{doubled}{where} is in more than one report")
    whole = not shards or digest(cases) == shards[0].selection
    insist(whole, f"the shards{where} do not add up to their selection: give each the same --previous report")


def merge(reports: Sequence[Report]) -> Report:
    for name in _MUST_AGREE:
        values = _values(reports, name)
        insist(len(values) <= 1, f"the reports differ in {name}: {' and '.join(values)}")
    shared = tuple(flag for flag in reports[0].flags if all(flag in report.flags for report in reports))
    cells: dict[str, list[Report]] = defaultdict(list)
    for report in reports:
        cells[" ".join(flag for flag in report.flags if flag not in shared)].append(report)
    for cell, members in cells.items():
        _check_shards(members, cell)
    cases = [
        replace(case, cell=f"{cell} {case.cell}".strip())
        for cell, members in cells.items()
        for report in members
        for case in report.cases
    ]
    names = dict.fromkeys(name for report in reports for name in report.environment)
    return Report(
        cases=tuple(case for _, case in sorted({case.label: case for case in cases}.items())),
        environment={name: "; ".join(_values(reports, name)) for name in names},
        flags=shared,
        outside=any(report.outside for report in reports),
        problems=tuple(dict.fromkeys(problem for report in reports for problem in report.problems)),
        complete=all(report.complete for report in reports),
        not_run=tuple(dict.fromkeys(id for report in reports for id in report.not_run)),
        seconds=max(report.seconds for report in reports),
    )
