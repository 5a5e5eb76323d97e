"""Workers, gateways, shards and interrupted runs."""

import json
import re
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from specparity.harness.core import hardware
from specparity.harness.selection.shards import take_shard

TEN_CASES = """
    @cells(*(f"topk={n}" for n in range(10)))
    def test_x(cell, books, request):
        options = request.config.stash[OPTIONS]
        request.config.stash[ENVIRONMENT]["model"] = f"seed {options.seed}"
        books.tokens_compared = int(cell[-1])
        books.outputs.append(cell)
        if cell == "topk=3":
            raise Failure(Finding(Phase.VERIFY, "a token differs"))
"""


def timeless(report):
    summary = {**report["summary"], "seconds": 0}
    return [{**case, "seconds": 0} for case in report["cases"]], summary, report["environment"]["model"]


@pytest.fixture
def shards(project):
    project.suite("a", TEN_CASES)
    for index in (1, 2, 3):
        project.run(f"--shard={index}/3", report=f"s{index}")
    return project


def test_three_shards_merged_equal_one_run(shards):
    shards.run()
    assert shards.cli("merge", "s3", "s1/report.json", "s2", "--report=merged").status == 1
    assert timeless(shards.report("merged")) == timeless(shards.report())


def test_merge_refuses_shards_that_do_not_make_one_run(shards, monkeypatch):
    def refusal(*reports):
        result = shards.cli("merge", *reports)
        assert result.status == 2
        return result.err

    assert "shard 2/3 is missing" in refusal("s1", "s3")
    assert "shard 1/3 is given twice" in refusal("s1", "s1", "s2", "s3")
    assert "absent" in refusal("s1", "s2", "absent")
    shards.run("topk=1", "topk=2", "--shard=3/3", report="narrow")
    assert "different selections" in refusal("s1", "s2", "narrow")
    shards.run("--shard=3/3", "--seed=1", report="seeded")
    assert "is missing" in refusal("s1", "s2", "seeded")
    short = shards.report("s3")
    short["cases"].pop()
    (shards.root / "short.json").write_text(json.dumps(short))
    assert "do not add up" in refusal("s1", "s2", "short.json")
    monkeypatch.setenv("SPECPARITY_COMMIT", "abc")
    shards.run("--shard=3/3", report="later")
    assert "differ in commit" in refusal("s1", "s2", "later")


def test_a_refused_merge_leaves_a_red_report_and_its_inputs(shards):
    shards.cli("merge", "s1", "s2", "s3", "--report=all")
    before = shards.report("s1")
    assert [shards.cli("merge", "s1", "s2", f"--report={folder}").status for folder in ("all", "s1")] == [2, 2]
    assert (shards.report("all")["problems"], shards.report("s1")) == (["shard 3/3 is missing"], before)


def test_cases_left_to_other_shards_have_not_vanished(project):
    project.suite("a", "def test_x(): pass\ndef test_y(): pass\ndef test_gone(): pass")
    project.run(report="old")
    project.suite("a", "def test_x(): pass\ndef test_y(): pass")
    project.run("--shard=1/2", "--previous=old")
    changes = (project.root / "out" / "report.md").read_text()
    assert re.findall("vanished: .*::(.*)", changes) == ["test_gone"]


def test_runs_with_different_flags_merge_as_cells(project):
    project.suite("a", "def test_x(): pass")
    for dtype in ("float16", "bfloat16"):
        project.run(f"--dtype={dtype}", "--backend=triton", report=dtype)
    assert project.cli("merge", "float16", "bfloat16", "--report=out").status == 0
    assert [case["cell"] for case in project.report()["cases"]] == ["--dtype=bfloat16", "--dtype=float16"]
    assert project.cli("merge", "float16", "float16").status == 2


def test_shards_balance_by_recorded_durations():
    seconds = {"slow": 9.0, **{f"quick{n}": 1.0 for n in range(17)}}
    ids = [*seconds, "new"]
    parts = [take_shard(ids, index, 3, seconds) for index in (1, 2, 3)]
    assert sorted(id for part in parts for id in part) == sorted(ids)
    assert [sum(seconds.get(id, 1) for id in part) for part in parts] == [9, 9, 9]


def test_a_killed_worker_is_an_engine_error_and_the_rest_run(project):
    project.suite("a", "def test_dies(): os.kill(os.getpid(), 9)\ndef test_x(): pass\ndef test_y(): pass")
    assert project.run("-n1").status == 1
    assert project.verdicts() == {"test_dies": "engine_error", "test_x": "passed", "test_y": "passed"}


def test_a_worker_that_dies_between_cases_is_red(project, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    dies_once = 'if os.environ.get("PYTEST_XDIST_WORKER") == "gw0": os._exit(1)'
    project.suite("a", f"{dies_once}\ndef test_x(): pass")
    assert project.run("-n1").status == 1
    assert project.verdicts() == {"test_x": "passed", "": "engine_error"}


def test_a_gateway_that_cannot_start_is_one_line(project):
    project.suite("a", "def test_x(): pass")
    result = project.run("--tx=popen//python=./no-such-python")
    assert (result.status, len(result.err.splitlines())) == (2, 1)


def test_the_first_failure_stops_every_worker(project):
    project.suite("a", "def test_a(): assert False\n@cells(*map(str, range(400)))\ndef test_b(cell): time.sleep(0.1)")
    assert project.run("-n2", "-x").status == 1
    assert not project.report()["complete"]
    assert len(project.report()["not_run"]) > 300


def test_a_run_through_a_socket_gateway_equals_a_local_one(project, tmp_path_factory):
    project.suite("a", TEN_CASES)
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
    folder = tmp_path_factory.mktemp("host")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as server:
        try:
            port = re.search(r"(\d+)\)", server.stdout.readline())[1]
            project.run("--seed=5", f"--tx=socket=127.0.0.1:{port}", report="remote")
        finally:
            server.kill()
    project.run("--seed=5")
    assert timeless(project.report("remote")) == timeless(project.report())
    assert (folder / "pyexecnetcache").is_dir()


def test_each_worker_has_one_gpu_and_one_thread(project, fake_gpus, monkeypatch):
    fake_gpus("GPU-a", "GPU-b")
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    project.suite(
        "a",
        """
        names = "PYTEST_XDIST_WORKER", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"
        @pytest.fixture(autouse=True)
        def note(): Path("seen " + " ".join(map(os.environ.get, names))).touch()
        @cells(*"abcd")
        def test_x(cell): pass
        """,
    )
    assert project.run("--device=cuda", "--tx=2*popen").status == 0
    assert sorted(path.name for path in project.root.glob("seen *")) == ["seen gw0 GPU-a 1", "seen gw1 GPU-b 1"]


@pytest.mark.parametrize(("visible", "workers"), [(None, 16), ("1", 8), ("", 0), ("-1", 0)])
def test_at_most_eight_workers_share_a_gpu(fake_gpus, monkeypatch, visible, workers):
    fake_gpus("GPU-a", "GPU-b")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (hardware.default_workers("cuda"), hardware.default_workers("cpu")) == (workers, 64)


@pytest.mark.parametrize(("mebibytes", "workers"), [("24564", 8), ("81559", 16)])
def test_a_large_gpu_gets_more_workers(fake_gpus, monkeypatch, mebibytes, workers):
    fake_gpus(mebibytes)  # The answer to every query.
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert hardware.default_workers("cuda") == workers


@pytest.mark.parametrize(("how", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 1), (signal.SIGKILL, 0)])
def test_an_interrupted_run_leaves_a_whole_report_marked_incomplete(project, how, workers):
    slow = "@cells(*map(str, range(300)))\ndef test_b(cell):\n    Path(cell).touch(); time.sleep(0.1)"
    project.suite("slow", f"def test_a(): pass\n{slow}")
    assert project.run("test_a").status == 0
    command = [sys.executable, "-m", "specparity.harness.cli", "run", "--suites=suites", "--report=out", f"-n{workers}"]
    # A test run in the background inherits an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while not (project.root / "3").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(how)
    report = project.report()
    assert (report["complete"], len(report["cases"]) + len(report["not_run"])) == (False, 301)
    assert ElementTree.parse("out/junit.xml").find("testsuite").get("errors") == "1"
    assert project.cli("merge", "out").status == 3
    if how != signal.SIGKILL:
        assert (process.returncode, project.verdicts()["test_a"]) == (3, "passed")
