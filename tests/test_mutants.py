"""Choosing mutants, and the order in which cases meet them."""

import pytest

from tools.mutant_hunt import Kill, case_order, hunt
from tools.mutants import Notes
from tools.mutations import Mutant, apart, applied, sample

SOURCE = "def f(a: int | None, b: int) -> int | None:\n    return a + b\n"


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree" / "engine").mkdir(parents=True)
    (tmp_path / "tree" / "engine" / "f.py").write_text(SOURCE + "x = 1 < 2\n")
    return tmp_path / "tree"


def test_each_place_is_mutated_once_and_no_annotation_is(tree):
    source, mutants = (tree / "engine" / "f.py").read_text(), sample(tree, 99, 0)
    assert sorted(mutant.line for mutant in mutants) == [2, 3, 3, 3]
    for mutant in mutants:
        pairs = enumerate(zip(source.splitlines(), mutant.apply(source).splitlines(), strict=True), 1)
        assert [number for number, (old, new) in pairs if old != new] == [mutant.line]
    assert sample(tree, 2, 0) == mutants[:2] != sample(tree, 2, 1)


def test_cases_that_reach_the_line_come_first_and_tests_take_turns():
    survey = {"seconds": {"a[1]": 1, "a[2]": 2, "b": 3, "c": 0}, "reach": {"f.py:2": ["a[1]", "a[2]", "b"]}}
    assert case_order(survey, Mutant("f.py", 2, "", 0)) == ["a[1]", "b", "a[2]", "c"]


def test_finished_work_is_kept_until_the_code_changes(tree, tmp_path):
    Notes.of(tmp_path, tree, []).write("one", {"killed_by": None})
    assert Notes.of(tmp_path, tree, []).read("one")["killed_by"] is None
    (tree / "engine" / "f.py").write_text(SOURCE)
    assert Notes.of(tmp_path, tree, []).read("one") is None


def test_mutants_of_different_lines_are_planted_together(tree):
    source, mutants = (tree / "engine" / "f.py").read_text(), sample(tree, 99, 0)
    groups = apart(mutants)
    assert [sorted(mutant.line for mutant in group) for group in groups] == [[2, 3], [3], [3]]
    lines = applied(source, groups[0]).splitlines()
    assert [lines[mutant.line - 1] for mutant in groups[0]] == [
        mutant.apply(source).splitlines()[mutant.line - 1] for mutant in groups[0]
    ]


def test_a_mutant_is_killed_only_by_a_case_that_is_red_with_it_alone():
    red_with = {"a": [], "b": [{1}, {5}], "c": [{2, 3}], "d": [{4}]}

    def meet(mutants, ids):
        return next((Kill(id, "failed") for id in ids if any(one <= {*mutants} for one in red_with[id])), None)

    kills = hunt(meet, range(7), "abcd")
    assert {mutant: kill.case for mutant, kill in kills.items()} == {1: "b", 5: "b", 4: "d"}
