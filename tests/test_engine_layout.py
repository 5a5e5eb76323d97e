"""The engine's parts import in one direction, a class name means one thing, and a table's row adds a model."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from test_layout import ROOT, imports

from specparity.engine.errors import InputError
from specparity.engine.settings import DRAFTER_TRAITS, TARGET_TRAITS, DrafterTraits, Settings, TargetTraits
from specparity.harness.commands.explore.settings import SeededRandom, features


def sources(folder):
    return {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / folder).rglob("*.py")}


def test_the_engine_has_no_import_cycle():
    """Among its top-level modules and packages. An import that serves only the type checker counts too."""
    needs = defaultdict(set)
    for file, source in sources("engine").items():
        own = Path(file).parts[1].removesuffix(".py")
        names = (name.split(".") for name in imports(source, file))
        needs[own] |= {name[2] for name in names if name[:2] == ["specparity", "engine"]} - {own}
    assert "worker" in needs["engine"]
    TopologicalSorter(needs).prepare()  # raises an error that names the cycle


def test_only_twins_share_a_class_name():
    trees = map(ast.parse, (sources("engine") | sources("harness/oracle")).values())
    names = Counter(node.name.lower() for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    twins = {"target", "drafter", *(name.replace("_", "") for name in DRAFTER_TRAITS)}
    assert {name for name, count in names.items() if count > 1 + (name in twins)} == set()


def test_a_row_makes_a_target_or_a_drafter_known(monkeypatch):
    monkeypatch.setitem(TARGET_TRAITS, "later", TargetTraits())
    monkeypatch.setitem(DRAFTER_TRAITS, "later", DrafterTraits())
    with pytest.raises(InputError, match="chains only"):
        Settings("later", "later", topk=2)
    drawn = [features(SeededRandom(seed), Settings(), ("torch",), False) for seed in range(100)]
    assert {one.target for one in drawn} == set(TARGET_TRAITS)
    assert {one.drafter for one in drawn} == {*DRAFTER_TRAITS, None} - {"dspark"}
