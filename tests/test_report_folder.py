"""Bad input, a full disk and a second run lose nothing, and leave nothing green."""

import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
from toy_server import serving

from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports import store
from specparity.harness.reports.records import Case, Report

RELEASED = Path(__file__).parent / "release" / "0.1.0"
FILES = ["junit.xml", "report.html", "report.json", "report.md"]
SUITE = """
    def test_x(request):
        if request.config.stash[OPTIONS].prompts: raise InputError("no such prompts")
    def test_y(): assert not Path("broken").exists()
"""


def stored(project, verdict=Verdict.PASSED, folder="out"):
    project.suite("a", SUITE)
    cases = (Case("suites/test_a.py::test_x", Verdict.PASSED), Case("suites/test_a.py::test_y", verdict))
    store.write(Report(cases), project.root / folder)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_kept_and_not_green(project):
    out = project.root / "out"
    assert list(project.verdicts()) == ["test_x", "test_y"] and names(out) == FILES
    assert project.report()["summary"]["status"] != 0 and "<error" in (out / "junit.xml").read_text()
    assert "specparity: passed" not in (out / "report.md").read_text()
    assert "an earlier run's cases" in (out / "report.md").read_text()


@contextmanager
def room_for(size):
    """A limit on the size of a file stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "args",
    [
        "run --oops",
        "run --dtype=int3",
        "run --seed=-1",
        "run --suites=suites --previous=out --waivers=typo.toml",
        "run --suites=suites --previous=out tpyo",
        "run --suites=suites --previous=out -n0 --prompts=typo.txt",
        "replay",
        "replay typo.json",
        "replay typo.json --dtype=int3",
        "merge typo --previous out",
        "merge --oops",
    ],
)
def test_bad_input_keeps_the_cases_of_a_green_report_and_turns_it_red(project, args):
    stored(project)
    assert project.cli(*args.split(), "--report", "out").status == 2
    assert_kept_and_not_green(project)
    assert project.report()["problems"]
    stored(project, folder="old")
    assert project.cli("compare", "old", "out").status == 1


@pytest.mark.parametrize("typo", ["--failed=out --waivers=typo.toml", "--faild=out", "--failed=otu"])
def test_the_failed_cases_can_still_be_rerun_after_a_typo(project, typo):
    stored(project, Verdict.FAILED)
    assert project.run(*typo.split()).status == 2
    assert project.run("--failed=out").status == 0
    assert project.verdicts() == {"test_y": "passed"} and "outdated" not in project.report()["environment"]


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ('{"schema": 2}', "has schema 2")])
def test_a_report_that_cannot_be_read_is_named_in_its_own_folder_too(project, text, cause):
    stored(project)
    file = project.root / "out" / "report.json"
    file.write_text(text) if text else file.unlink()
    assert cause in project.run("--failed=out").err


def test_a_missing_device_keeps_the_cases(project, fake_gpus):
    stored(project)
    fake_gpus()
    assert project.run("--device=cuda").status == 3
    assert_kept_and_not_green(project)


@pytest.mark.parametrize("typo", ["typo", "--oops"])
def test_a_failed_merge_leaves_its_inputs_alone(project, typo):
    stored(project)
    before = project.report()
    assert project.cli("merge", "out", typo, "--report=out").status == 2
    assert project.report() == before


@pytest.mark.parametrize(
    "args",
    ["acceptance --model=dense --draft=eagle --max-new-tokens=1", "acceptance --oops", "faults no-such-fault"],
)
def test_bad_input_leaves_no_earlier_result_of_another_command(project, args):
    stored(project)
    (project.root / "out" / f"{args.split()[0]}.json").write_text("{}")
    assert project.cli(*args.split(), "--report=out").status == 2
    assert names(project.root / "out") == FILES and project.report()["summary"]["status"] == 0


@pytest.mark.parametrize(
    "typo", ["--specparity-waivers=typo.toml", "typo.py", "--specparity-seed=-1", "--specparity-dtype=int3", "--oops"]
)
def test_bad_input_under_pytest_keeps_the_cases(pytester, project, typo):
    stored(project)
    assert pytester.runpytest_subprocess("--specparity-report=out", typo).ret in (2, 4)
    assert_kept_and_not_green(project)


@pytest.mark.parametrize("second", ["specparity", "pytest"])
def test_a_second_run_is_refused_the_folder(project, second):
    command = {
        "specparity": "specparity.harness.cli run --suites=suites -n0 test_x --report=out",
        "pytest": "pytest suites -k test_x --specparity-report=out",
    }[second]
    project.suite(
        "a",
        f"""
        import subprocess, sys
        def test_x(): pass
        def test_second():
            before = Path("out/report.json").read_text()
            done = subprocess.run([sys.executable, "-m", *{command.split()}], capture_output=True, text=True)
            assert done.returncode == 2 and "another run is writing to out" in done.stderr
            assert Path("out/report.json").read_text() == before
        """,
    )
    assert project.run("test_second").status == project.run("test_x").status == 0


@pytest.mark.parametrize("room", [100, 2000])
@pytest.mark.parametrize("verdict", [Verdict.PASSED, Verdict.FAILED])
def test_a_full_disk_leaves_a_red_report_and_no_green_one(project, verdict, room):
    stored(project, verdict)
    with room_for(room):
        result = project.run()
    assert result.status == 2 and "cannot write" in result.err
    assert names(project.root / "out") == ["earlier-report.json" if verdict is Verdict.PASSED else "report.json"]


def test_a_failed_record_keeps_the_old_recording(project):
    (old := project.root / "old.json").write_bytes(before := (RELEASED / "recording.json").read_bytes())
    with serving(drafts=4) as server, room_for(2000):
        result = project.cli("record", "old.json", "--engine=llamacpp", f"--candidate={server.url}")
    assert (result.status, old.read_bytes(), names(project.root)) == (2, before, ["old.json"])


def test_a_recording_does_not_replace_its_prompts(project):
    (project.root / "p.json").write_text('["one"]')
    with serving(drafts=4) as server:
        result = project.cli("record", "p.json", "--prompts=p.json", "--engine=llamacpp", f"--candidate={server.url}")
    assert (result.status, (project.root / "p.json").read_text()) == (2, '["one"]')


def test_a_link_a_mode_and_a_pipe_outlast_a_write(tmp_path):
    from specparity.harness.core.files import write_whole

    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    write_whole(link, "new")
    assert (link.is_symlink(), file.read_text(), stat.S_IMODE(file.stat().st_mode)) == (True, "new", 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_whole(pipe, "new")
        assert pipe.is_fifo() and reader.read() == "new"
