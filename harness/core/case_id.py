"""Case ids: `suites/FILE::TEST[axis=value,...]`, wherever the package is installed."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

PACKAGE = Path(__file__).resolve().parents[2]
BUNDLED_SUITES = PACKAGE / "suites"
DEFAULT_CELL = "default"
"""pytest's id of the cell with every axis at its default. A case id shows it with no brackets."""


@dataclass(frozen=True)
class CaseId:
    file: str
    test: str
    """`function`, or `Class::method`."""
    axes: frozenset[str]
    """Each is `axis=value`."""

    @classmethod
    def parse(cls, text: str) -> "CaseId":
        name, _, axes = text.partition("[")
        file, _, test = name.partition("::")
        return cls(file, test, frozenset(axes.removesuffix("]").split(",")) - {"", DEFAULT_CELL})

    @property
    def suite(self) -> str:
        return PurePosixPath(self.file).stem.removeprefix("test_")


def case_id(nodeid: str, path: Path | None = None) -> str:
    """pytest's own ids change with its root directory."""
    file, separator, test = nodeid.partition("::")
    if path and path.resolve().is_relative_to(BUNDLED_SUITES):
        file = path.resolve().relative_to(PACKAGE).as_posix()
    return file + separator + test.removesuffix(f"[{DEFAULT_CELL}]")


def only(id: str) -> str:
    """The selector of this one case. Without brackets, an id would select every cell of its test."""
    return id if "[" in id or "::" not in id else f"{id}[{DEFAULT_CELL}]"
