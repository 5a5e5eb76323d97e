"""`--failed` judges what the report judged, or refuses."""

import pytest

SUITE = """
    def test_x(): assert not Path("x").exists()
    def test_y(request): assert not (Path("y").exists() and request.config.stash[OPTIONS].dtype)
"""
SERVER = "--engine=openai --candidate=http://127.0.0.1:1"


def red_run(project, flags, broken="x", report="old"):
    project.suite("a", SUITE)
    (project.root / broken).touch()
    assert project.run(*flags.split(), report=report).status == 1
    (project.root / broken).unlink()


@pytest.mark.parametrize("asked", ["--failed=old", "/rerun-failed-ci --previous=old"])
@pytest.mark.parametrize(
    ("then", "now"),
    [
        (SERVER, ""),
        ("", SERVER),
        (SERVER + " --precision=f32", SERVER),
        ("--dtype=bfloat16", "--dtype=float32"),
        ("--fault=one --fault=two", "--fault=one"),
        ("--attention=mine:kernel", ""),
    ],
)
def test_other_flags_are_refused_with_those_to_give(project, asked, then, now):
    red_run(project, then)
    result = project.run(*asked.split(), *now.split())
    assert (result.status, project.verdicts(), len(result.err.splitlines())) == (2, {}, 1)
    assert f"ran with {then or 'no flag'}, and" in result.err
    assert project.list("--failed=old").out == "suites/test_a.py::test_x\n"
    assert project.run(*asked.split(), *then.split()).status == 0
    assert project.verdicts() == {"test_x": "passed"}


def test_a_server_may_move_and_be_given_longer(project):
    red_run(project, SERVER + " --prompts=p.txt")
    now = "--engine=openai", "--candidate=http://127.0.0.1:2", f"--prompts={project.root}/p.txt", "--timeout=500"
    assert project.run("--failed=old", *now).status == 0


def test_each_run_of_a_merged_report_has_its_own_red_cases(project):
    red_run(project, "--dtype=float16 --seed=1", "y", "half")
    assert project.run(report="plain").status == 0
    project.cli("merge", "plain", "half", "--report=all")
    result = project.run("--failed=all")
    assert result.status == 2 and "ran with --dtype=float16 --seed=1" in result.err
    red_run(project, "", "x", "plain")
    project.cli("merge", "plain", "half", "--report=all")
    result = project.run("--failed=all", "--seed=1", "--dtype=float16")
    assert project.verdicts() == {"test_y": "passed"}
    assert "not rerun: the red cases that ran with no flag" in result.err
