"""Which cases to try first for a fault."""

import tomllib
from collections.abc import Sequence
from importlib.resources import files

from specparity.harness import faults
from specparity.harness.selection.ids import CaseId


def read_hints(observe: str = "trace") -> dict[str, str]:
    tables = tomllib.loads(files(faults).joinpath("hints.toml").read_text("utf-8"))
    return dict(tables["hints"] | tables.get(observe, {}))


def nearest_first(ids: Sequence[str], hint: str | None) -> tuple[str, ...]:
    """When a matrix changes and the hinted case is gone, its closest relative is likely to do as well."""
    wanted = CaseId.parse(hint or "")

    def distance(id: str) -> tuple[bool, bool, int]:
        case = CaseId.parse(id)
        return case.test != wanted.test, case.file != wanted.file, len(case.axes ^ wanted.axes)

    return tuple(sorted(ids, key=distance))
