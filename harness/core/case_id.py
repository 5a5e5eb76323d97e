"""Case ids: `suites/FILE::TEST[axis=value,...]`, wherever the package is installed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from specparity.engine.errors import insist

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
    """The case id for a pytest node id. pytest's own ids change with its root directory, and these do not."""
    file, separator, test = nodeid.partition("::")
    if path and path.resolve().is_relative_to(BUNDLED_SUITES):
        file = path.resolve().relative_to(PACKAGE).as_posix()
    return file + separator + test.removesuffix(f"[{DEFAULT_CELL}]")


def only(id: str) -> str:
    """The selector of this one case. Without brackets, an id would select every cell of its test."""
    return id if "[" in id or "::" not in id else f"{id}[{DEFAULT_CELL}]"


@dataclass(frozen=True)
class Suites:
    """The folder that cases come from, with or without the bundled suites beside it."""

    folder: Path = BUNDLED_SUITES
    with_bundled: bool = False

    @classmethod
    def named(cls, values: Sequence[Path]) -> "Suites":
        """From the values of `--suites`. A folder of the user's that is called `bundled` still stands for itself."""
        ours = [path for path in values if str(path) == "bundled" and not path.is_dir()]
        own = [path for path in values if path not in ours][-1:]  # As with any flag, the last one counts.
        insist(all(map(Path.is_dir, own)), f"--suites {own[0] if own else ''} is not a folder")
        both = bool(own and ours)
        insist(not both or any(own[0].rglob("*test*.py")), f"--suites {own[0] if own else ''} holds no test file")
        for file in own[0].glob("test_*.py") if both and own[0].resolve().name == BUNDLED_SUITES.name else ():
            insist(not (BUNDLED_SUITES / file.name).exists(), f"{file} has the name of a bundled suite; rename it")
        return cls(own[0] if own else BUNDLED_SUITES, both)

    @property
    def flags(self) -> list[str]:
        return [] if self.folder.resolve() == BUNDLED_SUITES else [f"--suites={self.folder}"]

    def case_id(self, nodeid: str) -> str:
        """The case id for a node id. pytest names a file outside its root by the file's name alone."""
        file = nodeid.partition("::")[0]
        path = self.folder.resolve().parent / file if "/" in file else BUNDLED_SUITES / file
        return case_id(nodeid, path if self.with_bundled else None)
