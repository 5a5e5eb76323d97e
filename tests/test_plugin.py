"""The plugin under plain pytest."""

import re

import pytest

ENDINGS = """
    @cells("default", "topk=2")
    def test_holds(books, cell, request):
        request.config.stash[ENVIRONMENT]["dtype"] = request.config.stash[OPTIONS].dtype
    def test_unsupported(): raise Unsupported("no adapter")
    def test_required(): raise Unsupported("no cache")
    def test_missing(books): books.required.append("hit")
    def test_known(): raise Failure(Finding(Phase.STOP, "too late"))
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_verdicts_become_outcomes(pytester, project, workers):
    project.suite("a", ENDINGS)
    (project.root / "known.toml").write_text('[[waiver]]\ncases = "test_known"\nreason = "r"\nlink = "l"')
    flags = ["dtype=float32", "require=test_required", "waivers=known.toml", "report=out"]
    result = pytester.runpytest_subprocess(workers, "--strict-markers", *(f"--specparity-{flag}" for flag in flags))
    result.assert_outcomes(passed=2, skipped=1, failed=2, xfailed=1)
    result.stdout.fnmatch_lines(["2 passed, 2 not_exercised, 1 waived, 1 unsupported in *"])
    assert project.verdicts()["test_holds"] == "passed"
    assert project.report()["environment"]["dtype"] == "float32"


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ('raise InputError("no such file")', []),
        ('@cells(*"abcd")\ndef test_x(cell): raise InputError("no such file")', []),
        ("def test_x(): pass", ["--specparity-waivers=absent.toml"]),
    ],
    ids=["collection", "test", "waivers"],
)
def test_bad_input_is_one_line_and_status_2(pytester, project, source, flags, workers):
    project.suite("a", source)
    result = pytester.runpytest_subprocess(workers, *flags)
    assert result.ret == 2
    assert result.stderr.str().lower().count("no such file") == 1
    assert "no such file" not in result.stdout.str().lower()


def test_an_unrelated_run_is_unchanged(pytester):
    pytester.makepyfile(
        other_plugin="import pytest\n@pytest.fixture\ndef settings(): return 'theirs'",
        test_theirs="""
        import sys, pytest
        def test_keeps_its_fixture(settings): assert settings == "theirs"
        def test_gets_none_of_ours(run): pass
        def test_fails(): raise ValueError
        def test_little(): assert not {"torch", "numpy", "specparity.harness.plugin.fixtures"} & set(sys.modules)
        """,
    )

    def output(*args):
        result = pytester.runpytest_subprocess("-q", "-p", "other_plugin", "-p", "no:hypothesispytest", *args)
        result.assert_outcomes(passed=2, failed=1, errors=1)
        return re.sub(r"in [\d.]+s", "", result.stdout.str() + result.stderr.str())

    assert output() == output("-p", "no:specparity")


def test_a_short_suite_in_another_project_has_our_fixtures(pytester):
    pytester.makepyfile(
        """
        from specparity.harness import assert_same_tokens, matrix

        @matrix(topk=[1, 2])
        def test_mine(run, baseline, settings, workloads):
            scenario = workloads.scenario(workloads.request("a", workloads.some(1)[0], 0.5))
            assert_same_tokens(run(settings, scenario), baseline(settings.as_plain(), scenario))
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2)
    result.stdout.re_match_lines([r"2 passed in \d+ s; [1-9]\d* tokens compared"])


def test_a_projects_own_fixtures_may_have_our_names(pytester):
    pytester.makepyfile("""
        import pytest
        from specparity.harness import matrix
        @pytest.fixture
        def recording(): return 1
        @pytest.fixture
        def whole_run(): return 2
        def test_theirs(recording, whole_run): assert (recording, whole_run) == (1, 2)
        @matrix(topk=[1])
        def test_case(settings, recording): assert recording == 1
    """)
    pytester.runpytest_subprocess("--collect-only").stdout.fnmatch_lines(["*2 tests collected*"])
