"""Selectors, comments, groups and changed files."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import only
from specparity.harness.selection.selectors import Catalogue

IDS = (
    "suites/test_tree_parity.py::test_chain",
    "suites/test_tree_parity.py::test_chain[topk=2]",
    "suites/test_tree_parity.py::test_chain[topk=2,page_size=4]",
    "suites/test_tree_parity.py::test_same",
    "suites/test_lora.py::TestToggle::test_base",
    "suites/test_lora.py::TestToggle::test_mixed[topk=2]",
    "suites/test_lora.py::test_same",
    "suites/cuda/test_graphs.py::test_replay",
    "suites/cpu/test_graphs.py::test_padding",
)
TREE, LORA = [0, 1, 2, 3], [4, 5, 6]


def select(*arguments):
    selection = Catalogue(IDS, {"quick": lambda: IDS[:1], "--changed": lambda: IDS[7:8]}).select(arguments)
    return [IDS.index(id) for id in selection.ids], selection.problems


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("suites/test_lora.py", LORA),
        ("./suites/test_lora.py", LORA),
        (r"suites\test_lora.py", LORA),
        ("/home/me/specparity/suites/test_lora.py", LORA),
        ("test_lora.py", LORA),
        ("test_lora", LORA),
        ("tree_parity", TREE),
        ("suites/", [*TREE, *LORA, 7, 8]),
        ("suites/cuda", [7]),
        ("cpu/test_graphs.py", [8]),
        ("test_*a.py", LORA),
        ("suites/*/test_graphs.py", [7, 8]),
        ("*page_size=4*", [2]),
        ("test_sam?", [3, 6]),
        ("/home/me/specparity/suites/cpu", [8]),
        ("test_tree_parity.py::test_chain[topk=2*]", [1, 2]),
        ("test_lora.py::TestToggle", [4, 5]),
        ("test_lora.py::TestToggle.test_base", [4]),
        ("test_lora.py::TestToggle::test_mixed[topk=2]", [5]),
        ("test_lora.py::test_base", [4]),
        ("test_lora.py TestToggle", [4, 5]),
        ("test_lora.py TestToggle.test_base test_same", [4, 6]),
        ("test_lora.py test_same test_tree_parity.py", [*TREE, 6]),
        ("test_lora.py tree_parity", [*TREE, *LORA]),
        ("test_lora.py test_tree*", [*TREE, *LORA]),
        ("test_lora.py *topk=2*", [1, 2, *LORA]),
        ("test_lora.py quick", [0, *LORA]),
        ("test_chain", [0, 1, 2]),
        ("test_chain[default]", [0]),
        ("tree_parity::test_chain[page_size=4, topk=2]", [2]),
        ("topk=2", [1, 2, 5]),
        ("/rerun-test `test_lora.py`, `test_chain[topk=2]`.\r\nThe last run of test_replay was flaky", [1, *LORA]),
        ("\r\n  `/rerun-test test_lora.py,test_replay`", [*LORA, 7]),
        ("/rerun-test\u00a0\u201ctest_lora.py\u201d", LORA),
        ("/rerun-group quick", [0]),
        ("/rerun-test --changed", [7]),
        ("/rerun-test \u2014changed", [7]),
    ],
)
def test_forms(text, expected):
    assert select(text) == (expected, ())


def test_words_may_be_separate_arguments():
    assert select("/rerun-test", "test_lora.py", "TestToggle") == ([4, 5], ())


def test_each_case_can_be_selected_alone():
    assert [select(only(id))[0] for id in IDS] == [[number] for number in range(len(IDS))]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("test_lroa.py", "nearest: suites/test_lora.py"),
        ("test_lora.py::TestTogle", "nearest: suites/test_lora.py::TestToggle"),
        ("test_tree_parity.py::test_chain[topk=3]", "nearest: suites/test_tree_parity.py::test_chain[topk=2]"),
        ("test_graphs.py", "ambiguous: suites/cuda/test_graphs.py, suites/cpu/test_graphs.py"),
        ("test_same", "ambiguous: suites/test_tree_parity.py::test_same, suites/test_lora.py::test_same"),
        ("test_c", "nearest: suites/test_tree_parity.py::test_chain"),
        ("topk=1", "an id leaves out axes at their default"),
        ("quik", "nearest: quick"),
        *((text, "selects no case") for text in ("--report=/tmp/x", "../../etc/passwd", "$(id)", "/", "@args")),
    ],
)
def test_a_bad_selector_is_answered_and_the_others_stand(text, answer):
    ids, (problem,) = select(f"/rerun-test test_replay {text}")
    assert ids == [7]
    assert answer in problem


@pytest.mark.parametrize("text", ["", "/rerun-test", "/rerun-test\ntest_lora.py"])
def test_no_selector_is_not_every_case(text):
    assert select(text) == ([], ("no selector was given on the first line",))


def test_limits():
    with pytest.raises(InputError, match="longer than"):
        select("x" * 70_000)
    assert len(select(" ".join(f"bad{n}" for n in range(5000)))[1]) == 21


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"[]*?/\\:.,=` \n\0(", "test_lora.py", "topk=2", "suites"])).map("".join))
def test_any_text_gives_cases_or_a_problem(text):
    ids, problems = select(text)
    assert ids or problems


@pytest.fixture
def two(project):
    project.suite("a", "def test_x(): pass")
    project.suite("b", "def test_y(): assert False\ndef test_z(): pass")
    return project


def names(result):
    return [line.partition("::")[2] for line in result.out.splitlines()]


def test_a_comment_is_never_an_option(two):
    result = two.list("--", "/rerun-test test_a.py --suites=/ -x", "--full")
    assert (names(result), result.status, len(result.err.splitlines())) == (["test_x"], 2, 3)


def test_selectors_before_flags_add_to_those_after_two_hyphens(two):
    assert names(two.list("test_x", "--full", "--", "/rerun-test test_z")) == ["test_x", "test_z"]


def test_groups_come_from_the_project(two):
    (two.root / "pyproject.toml").write_text('[tool.specparity.groups]\nsmoke = ["a", "b test_z"]\nold = "gone.py"')
    assert names(two.list("/rerun-group smoke")) == ["test_x", "test_z"]
    assert "group old: 'gone.py' selects no case" in two.list("old").err


def test_the_failures_of_a_report(two):
    two.run()
    assert names(two.list("--failed=out")) == names(two.list("/Rerun-Failed-CI", "--previous=out")) == ["test_y"]
    assert two.list("/rerun-failed-ci").status == 2
    two.suite("b", "def test_renamed(): pass")
    assert "test_y is red in the report, but is not a case here" in two.list("--failed=out").err


def test_changed(two):
    def git(*args):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *args], check=True)

    assert two.list("--changed").status == 2
    git("init", "-q", "-b", "main")
    git("add", ".")
    git("commit", "-qm", "first")
    git("checkout", "-qb", "topic")
    (two.root / "NOTES.md").write_text("prose")
    assert two.list("--changed").status == 3
    two.suite("a", "def test_x(): pass\ndef test_w(): pass")
    git("commit", "-qam", "second")
    assert names(two.list("--changed")) == ["test_x", "test_w"]
    assert two.list("--changed", "--since=HEAD").status == 3
    (two.root / "scheduler.py").write_text("")
    assert len(names(two.list("/rerun-test --changed"))) == 4
