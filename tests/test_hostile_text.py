"""A key reaches no report, and nobody's text commands a CI runner."""

import json
import re

import pytest
from toy_server import serving

from specparity.harness.core.options import Options, as_public_flags
from specparity.harness.core.text import one_line

KEY = "made/up+0123456789'abc"
TEXT = "a\n::error::one\n \u00a0::stop-commands::two\nb ##[error]three ##vso[task.complete] ##teamcity[buildStop]"
COMMAND = re.compile(r"^\s*::\w|##\w*\[", re.MULTILINE)
SUITE = f"""
    def test_fails(): raise Failure(Finding(Phase.STOP, {TEXT!r}))
    def test_breaks(): raise EngineError({TEXT!r})
    def test_skips(): raise Unsupported({TEXT!r}.replace("\\n", " "))
    def test_known(): assert False
"""


@pytest.fixture
def hostile(project):
    project.suite("a", SUITE)
    waiver = f'[[waiver]]\ncases = "test_known"\nreason = {json.dumps(TEXT)}\nlink = "l"'
    (project.root / "known.toml").write_text(waiver)
    return project


def test_the_log_holds_no_command_and_the_report_holds_the_text(hostile):
    run = hostile.run("--waivers=known.toml", "-v")
    assert hostile.cases()["test_breaks"]["detail"] == TEXT
    for result in (run, hostile.cli("merge", "out"), hostile.run("--waivers=##[error]three")):
        assert "three" in result.out + result.err and not COMMAND.search(result.out + result.err)


def test_pytests_log_holds_no_command(pytester, hostile):
    out = pytester.runpytest_subprocess("-rA", "-v", "--specparity-waivers=known.toml").stdout.str()
    assert "three" in out and not COMMAND.search(out)


def test_a_printed_request_still_sends_the_same_text():
    shown = one_line(json.dumps({"prompt": TEXT}))
    assert not COMMAND.search(shown) and json.loads(shown) == {"prompt": TEXT}
    assert one_line("test_a.py::Class::test[x=1]") == "test_a.py::Class::test[x=1]"


@pytest.mark.parametrize(
    "args",
    [
        json.dumps({"api_key": KEY, "n": 4}),
        json.dumps({"apiKey": KEY}).replace("/", "\\/"),
        json.dumps({"extra_headers": {"X-Mine": f"Bearer {KEY}"}}),
        json.dumps({"credentials": {"users": [KEY]}}),
        json.dumps({"hf_token": KEY}),
        json.dumps({"user": f"sk-{KEY}"}),
        json.dumps({"api_key": KEY})[:-1],
    ],
)
@pytest.mark.parametrize("flag", ["--candidate-args", "--candidate-arg"])
def test_a_key_among_the_arguments_reaches_no_report(project, flag, args):
    project.suite("a", "def test_x(): assert False")
    result = project.run("--engine=openai", f"{flag}={args}")
    assert result.status in (1, 2)
    files = [file.read_text() for file in (project.root / "out").iterdir()]
    assert "0123456789" not in "".join([result.out, result.err, *files])


def test_a_key_among_a_sides_arguments_is_in_no_printed_request(project):
    with serving() as baseline, serving(drafts=4, noise=1.0) as candidate:
        sides = f'baseline.url = "{baseline.url}"\ncandidate.url = "{candidate.url}"\n'
        (project.root / "c.toml").write_text(f'engine = "llamacpp"\n{sides}candidate.args.api_key = "{KEY}"')
        out = project.cli(
            "run", "--config=c.toml", "--report=out", "test_speculation_matches_plain[workload=short]"
        ).out
    assert '"api_key":"<hidden>"' in out and "0123456789" not in out + json.dumps(project.report())


def test_other_arguments_stay_as_typed():
    args = '{"eos_token":"</s>","tokens":["a"],"max_tokens":4,"assistant_model":"org/name"}'
    assert as_public_flags(Options(candidate_args=args)) == (f"--candidate-args={args}",)
