"""Named groups of selectors, from `[tool.specparity.groups]` in the project's pyproject.toml."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from specparity.engine.errors import insist
from specparity.harness.selection.selectors import Catalogue, Groups
from specparity.harness.user_files import read_toml, strings

PROJECT_FILE = Path("pyproject.toml")


def _members(name: str, selectors: Sequence[str], ids: Sequence[str]) -> tuple[str, ...]:
    selection = Catalogue(ids).select(selectors)
    insist(not selection.problems, f"group {name}: {'; '.join(selection.problems)}")
    return selection.ids


def named_groups(ids: Sequence[str], file: Path | None = None) -> Groups:
    """`file` takes the place of pyproject.toml. The group `all` is always there."""
    path = file or PROJECT_FILE
    table = read_toml(path) if file or path.exists() else {}
    for key in ("tool", "specparity", "groups"):
        table = table.get(key, {})
        insist(isinstance(table, dict), f"{path}: tool.specparity.groups must be a table")
    insist(table or not file, f"{path} has no [tool.specparity.groups] table")
    groups = {name: partial(_members, name, strings(table[name], f"{path}: group {name}"), ids) for name in table}
    return {"all": lambda: ids, **groups}
