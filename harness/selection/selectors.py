"""Selectors and named groups to case ids. A selector is only compared with ids: it opens no path and sets no option."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from specparity.engine.errors import InputError, insist
from specparity.harness.core.case_id import CaseId
from specparity.harness.core.files import read_toml, strings
from specparity.harness.selection.comments import words

MOST_PROBLEMS = 20
"""After this many bad selectors the rest are not read."""
SHOWN_CHARACTERS = 200
_DEFAULTS_ARE_UNNAMED = " (an id leaves out axes at their default)"

Groups = Mapping[str, Callable[[], Iterable[str]]]
"""Names that stand for case ids."""
PROJECT_FILE = Path("pyproject.toml")


@dataclass(frozen=True)
class Selection:
    ids: tuple[str, ...]
    problems: tuple[str, ...] = ()


def _is_glob(selector: str) -> bool:
    return "*" in selector or "?" in selector


def _glob(pattern: str) -> Callable[[str], object]:
    """A matcher in which only `*` and `?` are special, since brackets hold axes."""
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]"))).match


def _names(file: str) -> tuple[str, ...]:
    """Every way to name a file short of a longer path."""
    parts = PurePosixPath(file).parts
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    bare = parts[-1].removeprefix("test_")
    return (*tails, bare, *(name.removesuffix(".py") for name in (*tails, bare)))


class Catalogue:
    """The collected cases."""

    def __init__(self, ids: Sequence[str], groups: Groups | None = None) -> None:
        self._ids, self._groups = ids, groups or {}
        self._files: dict[str, dict[str, CaseId]] = defaultdict(dict)
        for id in ids:
            case = CaseId.parse(id)
            self._files[case.file][id] = case

    def select(self, arguments: Iterable[str]) -> Selection:
        """The selected cases in collection order, and a line for each bad selector."""
        selectors = self._join_names([word for argument in arguments for word in words(argument)])
        chosen: set[str] = set()
        problems = [] if selectors else ["no selector was given on the first line"]
        for selector in dict.fromkeys(selectors):
            try:
                chosen.update(self._groups[selector]() if selector in self._groups else self._resolve(selector))
            except InputError as error:
                problems.append(str(error))
            if len(problems) == MOST_PROBLEMS:
                problems.append(f"the selectors after these {MOST_PROBLEMS} bad ones were not read")
                break
        return Selection(tuple(id for id in self._ids if id in chosen), tuple(problems))

    def _join_names(self, selectors: Sequence[str]) -> list[str]:
        """`file.py Class test` means `file.py::Class file.py::test`. A glob stands alone: it may mean other files."""
        joined: list[str] = []
        file = None
        for selector in selectors:
            if file and not _is_glob(selector) and self._matches(f"{file}::{selector}"):
                joined[-1:] = [f"{file}::{selector}"] if joined[-1] == file else [joined[-1], f"{file}::{selector}"]
            else:
                joined.append(selector)
                file = selector if len(self._files_named(selector)) == 1 and "::" not in selector else None
        return joined

    def _files_named(self, path: str) -> list[str]:
        path = path.replace("\\", "/").removeprefix("./")
        if path in self._files:
            return [path]
        return [file for file in self._files if path in _names(file) or path.endswith(f"/{file}")]

    def _files_under(self, path: str) -> list[str]:
        folder = "/" + path.replace("\\", "/").removeprefix("./").strip("/")
        return [
            file
            for file in self._files
            if f"{folder}/" in f"/{file}" or folder.endswith(f"/{PurePosixPath(file).parent}")
        ]

    def _cases(self, files: Iterable[str], wanted: CaseId, exact_cell: bool) -> list[str]:
        test = f"::{wanted.test.replace('.', '::')}::"
        return [
            id
            for file in files
            for id, case in self._files[file].items()
            if (not wanted.test or test in f"::{case.test}::") and (not exact_cell or case.axes == wanted.axes)
        ]

    def _globbed(self, pattern: str) -> list[str]:
        """The cases of the files that match, or if none does, the tests and cases that match."""
        matches = _glob(pattern.replace("\\", "/").removeprefix("./"))
        names = {file: _names(file) for file in self._files}
        if files := [file for file in self._files if any(map(matches, names[file]))]:
            return [id for file in files for id in self._files[file]]
        return [
            id
            for file, cases in self._files.items()
            for id, case in cases.items()
            if any(matches(name + rest) for name in names[file] for rest in (f"::{case.test}", id[len(file) :]))
            or matches(case.test)
        ]

    def _matches(self, selector: str) -> list[str]:
        wanted, exact_cell = CaseId.parse(selector), "[" in selector
        if _is_glob(selector):
            return self._globbed(selector)
        if files := self._files_named(wanted.file):
            return self._cases(files, wanted, exact_cell)
        if re.fullmatch(r"\w+=[^=]+", selector):
            return [id for cases in self._files.values() for id, case in cases.items() if selector in case.axes]
        if not wanted.file.strip("/"):
            return []
        if files := self._files_under(selector):
            return [id for file in files for id in self._files[file]]
        return self._cases(self._files, CaseId.parse(f"::{selector}"), exact_cell)

    def _resolve(self, selector: str) -> list[str]:
        shown = repr(selector[:SHOWN_CHARACTERS])
        ids = self._matches(selector)
        if not ids:
            nearest = self._nearest(selector[:SHOWN_CHARACTERS])
            advice = f"nearest: {nearest}" if nearest else "see `specparity list`"
            raise InputError(f"{shown} selects no case; {advice}" + (_DEFAULTS_ARE_UNNAMED if "=" in selector else ""))
        files = list(dict.fromkeys(CaseId.parse(id).file for id in ids))
        names_many = re.search(r"[*?]|^\w+=", selector) or self._files_under(selector)
        test = "" if self._files_named(CaseId.parse(selector).file) else f"::{selector}"
        insist(len(files) == 1 or names_many, f"{shown} is ambiguous: {', '.join(file + test for file in files)}")
        return ids

    def _nearest(self, selector: str) -> str:
        spellings = {name: name for name in self._groups if not name.startswith("-")}
        for file, cases in self._files.items():
            short = PurePosixPath(file).name
            spellings |= dict.fromkeys(_names(file), file)
            for id, case in cases.items():
                if "[" in selector:
                    spellings[id if "/" in selector else short + id[len(file) :]] = id
                elif "=" in selector:
                    spellings |= {axis: axis for axis in case.axes}
                else:
                    test = f"{file}::{case.test}"
                    spellings |= dict.fromkeys((test, f"{short}::{case.test}", *case.test.split("::")), test)
        close = [name for name in spellings if name.startswith(selector)]
        close += difflib.get_close_matches(selector, spellings, n=8, cutoff=0.5)
        return ", ".join(list(dict.fromkeys(spellings[name] for name in close))[:3])


def _members(name: str, selectors: Sequence[str], ids: Sequence[str]) -> tuple[str, ...]:
    selection = Catalogue(ids).select(selectors)
    insist(not selection.problems, f"group {name}: {'; '.join(selection.problems)}")
    return selection.ids


def named_groups(ids: Sequence[str], file: Path | None = None) -> Groups:
    """The groups of `file` or pyproject.toml, and the group `all`."""
    path = file or PROJECT_FILE
    table = read_toml(path) if file or path.exists() else {}
    for key in ("tool", "specparity", "groups"):
        table = table.get(key, {})
        insist(isinstance(table, dict), f"{path}: tool.specparity.groups must be a table")
    insist(table or not file, f"{path} has no [tool.specparity.groups] table")
    groups = {name: partial(_members, name, strings(table[name], f"{path}: group {name}"), ids) for name in table}
    return {"all": lambda: ids, **groups}
