"""`specparity run` on fake suites: verdicts, exit status and the report."""

import pkgutil
import shlex
from dataclasses import fields

import pytest

from specparity.harness import commands
from specparity.harness.core.options import Options

EVERY_ENDING = """
    def test_holds(books):
        books.tokens_compared, books.accepted, books.drafted = 30, 4, 12
        books.accept_lengths.update({0: 2, 1: 1, 3: 1})
        books.required.append("hit")
        books.evidence["hit"] += 2
    def test_noise(books):
        books.tokens_compared, books.within_noise = 12, True
    @cells("topk=2,page_size=4", "topk=2", "topk=4")
    def test_finding(books, cell):
        books.required.append("hit")
        raise Failure(Finding(Phase.DRAFT, "the tree differs", request=cell, margin=float("nan"), actual_tokens=(1,)))
    def test_assert(): assert 1 == 2
    def test_engine(): raise EngineError("hung")
    def test_crash(): {}["key"]
    def test_group(): raise ExceptionGroup("two", [Failure(Finding(Phase.STOP, "late")), KeyError()])
    def test_unsupported(): raise Unsupported("no adapter is loaded")
    def test_skip(): pytest.skip("no GPU")
    def test_idle(): raise NotExercised("never drafted")
    def test_missing(books): books.required.append("padded replay")
    @pytest.fixture
    def leaky():
        yield
        raise Failure(Finding(Phase.ACCOUNTING, "a page leaked"))
    def test_teardown(leaky): pass
    @pytest.fixture
    def dead(): raise EngineError("refused")
    def test_setup(dead): pass
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_every_ending_has_its_verdict(project, workers):
    project.suite("endings", EVERY_ENDING)
    result = project.run("-n", workers)
    assert result.status == 1
    assert project.verdicts() == {
        "test_holds": "passed",
        "test_noise": "within_noise",
        "test_finding[topk=2,page_size=4]": "failed",
        "test_finding[topk=2]": "failed",
        "test_finding[topk=4]": "failed",
        "test_assert": "failed",
        "test_engine": "engine_error",
        "test_crash": "engine_error",
        "test_group": "failed",
        "test_unsupported": "unsupported",
        "test_skip": "unsupported",
        "test_idle": "not_exercised",
        "test_missing": "not_exercised",
        "test_teardown": "failed",
        "test_setup": "engine_error",
    }
    report, cases = project.report(), project.cases()
    assert (report["schema"], report["complete"], report["summary"]["tokens_compared"]) == (1, True, 42)
    assert report["summary"]["acceptance_by_depth"] == [0.5, 0.25, 0.25]
    assert {"device", "torch", "seed", "commit", "goldens_hash", "models_hash"} <= set(report["environment"])
    assert (cases["test_holds"]["evidence"], cases["test_holds"]["suite"]) == ({"hit": 2}, "endings")
    assert cases["test_missing"]["evidence"] == {"padded replay": 0}
    assert cases["test_finding[topk=4]"]["finding"]["actual_tokens"] == [1]
    assert "NaN" not in (project.root / "out" / "report.json").read_text()
    assert result.out.count("the tree differs") == 1
    assert "FAILED: 3 cases" in result.out and "KeyError" in result.out


def test_the_printed_command_reruns_that_case_alone(project):
    project.suite("a", '@cells("topk=2", "default")\ndef test_x(cell): raise Failure(Finding(Phase.DRAFT, "no"))')
    out = project.run("--seed=7", "--fault=one", "--fault=two").out
    command = shlex.split(out.partition("reproduce: ")[2].splitlines()[0])
    assert project.cli(*command[1:], "-n0", "--report=again").status == 1
    assert project.verdicts("again") == {"test_x": "failed"}
    assert project.report("again")["flags"] == ["--seed=7", "--fault=one", "--fault=two"]


@pytest.mark.parametrize(
    ("args", "status"),
    [
        ("test_holds test_noise test_unsupported", 0),
        ("test_unsupported", 3),
        ("test_holds test_missing", 3),
        ("test_holds test_unsupported --require test_unsupported", 3),
        ("test_holds test_missing nonsense", 2),
        ("test_holds --require nonsense", 2),
        ("test_engine nonsense", 1),
        ("test_holds --shard 2/2", 3),
    ],
)
def test_exit_status(project, args, status):
    project.suite("endings", EVERY_ENDING)
    assert project.run(*args.split()).status == status == project.report()["summary"]["status"]


BAD_INPUT = {
    "import": 'raise InputError("no such checkpoint")',
    "fixture": """
        @pytest.fixture(scope="session")
        def model(): raise InputError("no such checkpoint")
        @cells(*"abcdef")
        def test_x(cell, model): pass
    """,
    "test": '@cells(*"abcdef")\ndef test_x(cell): raise InputError("no such checkpoint")',
}


@pytest.mark.parametrize("place", BAD_INPUT)
def test_bad_input_is_one_line_once(project, place):
    project.suite("a", BAD_INPUT[place])
    result = project.run("-n2")
    assert (result.status, result.err) == (2, "specparity: no such checkpoint\n")
    assert "checkpoint" not in result.out
    assert project.report()["problems"] == ["no such checkpoint"]


@pytest.mark.parametrize(
    "args",
    [
        "--dtype=int3",
        "--timeout=nan",
        "--seed=-1",
        "--shard=0/2",
        "--shard=x",
        "-n-1",
        "--engine=openai -n2",
        "--engine=openai --attention=mine:kernel",
        "--engine=openai --backend=triton",
        "--engine=openai --fault=kv-not-moved",
        "--engine=nonesuch",
        "--oops",
    ],
)
def test_impossible_flags_are_one_line(project, args):
    project.suite("a", "def test_x(): pass")
    result = project.run(*args.split())
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)


def test_a_bad_waiver_file_leaves_no_earlier_green_report(project):
    project.suite("a", "def test_x(): pass")
    assert (project.run().status, project.run("--waivers=lost.toml").status) == (0, 2)
    assert project.report()["problems"] == ["lost.toml: No such file or directory"]


def test_a_report_folder_that_cannot_be_written_is_refused_before_any_case(project):
    project.suite("a", 'def test_x(): Path("ran").touch()')
    (project.root / "out").write_text("")
    assert project.run().status == 2
    assert not (project.root / "ran").exists()


def test_a_suite_that_cannot_be_imported_is_red_and_the_others_run(project):
    project.suite("a", "import no_such_module")
    project.suite("b", "def test_x(): pass")
    result = project.run()
    assert (result.status, project.verdicts()) == (1, {"": "engine_error", "test_x": "passed"})
    assert "no_such_module" in result.out
    assert project.list().status == 1


def test_every_option_is_a_flag(project, capsys):
    with pytest.raises(SystemExit):
        project.cli("run", "--help")
    usage = capsys.readouterr().out
    assert all(f"--{field.name.replace('_', '-').removesuffix('s')}" in usage for field in fields(Options))


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(commands.__path__)])
def test_every_command_has_its_help(project, capsys, name):
    with pytest.raises(SystemExit):
        project.cli(name, "--help")
    assert capsys.readouterr().out.startswith(f"usage: specparity {name} ")


def test_cuda_without_a_gpu_is_one_line(project, fake_gpus):
    fake_gpus()
    result = project.run("--device=cuda")
    assert (result.status, result.err) == (3, "specparity: --device cuda: no NVIDIA GPU is visible on this machine\n")


def test_shuffle_is_seeded(project):
    project.suite("a", '@cells(*"abcdefgh")\ndef test_x(cell): pass')
    plain, first, again = (
        [line for line in project.run("-v", *args).out.splitlines() if "::" in line]
        for args in ((), ("--shuffle=1",), ("--shuffle=1",))
    )
    assert first == again != plain == sorted(first)


@pytest.mark.parametrize(
    "url", ["http://user:hunter2@127.0.0.1:9", "user:hunter2@127.0.0.1:9", "127.0.0.1:9?key=hunter2"]
)
def test_an_outside_summary_says_what_was_not_judged_and_hides_passwords(project, url):
    project.suite("lora", 'def test_x(): raise Unsupported("start the server with --lora")')
    project.suite(
        "parity",
        """
        def test_y(request): request.config.stash[ENVIRONMENT]["noise"] = "errors above 0.02 are seen"
        def test_z(): assert False
        """,
    )
    out = project.run("--engine=openai", f"--candidate={url}").out
    assert "not judged (unsupported): 1 case of lora: start the server with --lora" in out
    assert "noise: errors above 0.02 are seen" in out
    assert "hunter2" not in out + "".join(file.read_text() for file in (project.root / "out").iterdir())


TURNS = """
    up, started = ["baseline"], []
    @pytest.fixture(scope="session")
    def servers(request):
        started.append(1)
        request.config.stash[NEXT_TURN] = swap
    @cells("a", "b")
    def test_waits(cell, servers):
        if len(up) < 4:
            raise Deferred("the other server")
        assert started == [1]
"""


def test_deferred_cases_run_again_as_servers_take_turns(project):
    project.suite("a", TURNS + '    def swap(): up.append("other")')
    assert project.run("--engine=openai").status == 0
    assert project.verdicts() == {"test_waits[a]": "passed", "test_waits[b]": "passed"}


def test_a_server_that_misses_its_turn_fails_the_waiting_cases(project):
    project.suite("a", TURNS + '    def swap(): raise EngineError("did not start")')
    assert project.run("--engine=openai").status == 1
    assert [case["reason"] for case in project.cases().values()] == ["did not start"] * 2


def test_rounds_end_when_they_make_no_progress(project):
    project.suite(
        "a",
        """
        done = []
        def test_later():
            if not done: raise Deferred("the candidate")
        def test_never(): raise Deferred("a third server")
        def test_first(): done.append(1)
        """,
    )
    project.run("--engine=openai")
    assert project.verdicts() == {"test_later": "passed", "test_never": "engine_error", "test_first": "passed"}
