"""The manual's links resolve, and its examples run."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from toy_server import serving

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "docs" / "examples"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SUITE = ("--suites=my_suites", "--workers=0", "--report=out")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def broken_links(page):
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_is_seen(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# It's `here`\n[right](#its-here) [`wrong`](#gone) [missing](b.md)\n```sh\n# gone\n```\n")
    assert broken_links(page) == ["a.md#gone", "b.md#"]


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()


@pytest.mark.parametrize("guide", ["write-an-adapter", "write-a-suite"])
def test_a_guide_quotes_the_examples_as_they_are(guide):
    files = "\n".join(path.read_text() for path in EXAMPLES.rglob("*") if path.suffix in (".py", ".toml"))
    blocks = FENCE.findall((ROOT / "docs" / "guides" / f"{guide}.md").read_text())
    quoted = [text for language, text in blocks if language in ("python", "toml")]
    assert quoted and [text for text in quoted if text not in files] == []


def test_the_guide_shows_the_failure_that_is_printed(project):
    shutil.copytree(ROOT / "tests" / "replays", project.root / "tests" / "replays")
    (_, block), *_ = FENCE.findall((ROOT / "docs" / "guides" / "read-a-failure.md").read_text())
    command, _, shown = block.partition("\n")
    result = project.cli(*command.removeprefix("$ specparity ").split())
    assert result.status == 1 and shown in result.out


@pytest.fixture
def examples(project, monkeypatch):
    """A copy of the examples as the working folder, with the tiny models in it."""
    shutil.copytree(EXAMPLES, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("tiny", "__pycache__"))
    monkeypatch.syspath_prepend(project.root)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert project.cli("models", "tiny").status == 0
    yield project
    for name in [name for name in sys.modules if name.startswith(("my_", "test_limit"))]:
        del sys.modules[name]


def assert_passes(project, *args):
    result = project.cli("run", *args)
    assert result.status == 0, result.out + result.err
    assert set(project.verdicts().values()) == {"passed"}, result.out


@pytest.mark.parametrize("observe", ["trace", "outputs"])
def test_the_example_suite_passes_on_the_reference_engine(examples, observe):
    assert_passes(examples, *SUITE, f"--observe={observe}")


@pytest.mark.parametrize(("flaw", "verdict"), [("", "passed"), ("overruns_limit", "failed")])
def test_the_example_suite_judges_a_pair_of_servers(examples, flaw, verdict):
    with serving() as baseline, serving(drafts=3, flaw=flaw) as candidate:
        examples.cli("run", *SUITE, "--engine=llamacpp", f"--baseline={baseline.url}", f"--candidate={candidate.url}")
    assert examples.verdicts() == {"test_limit_is_kept": verdict}


@pytest.mark.parametrize("scorer", [(), ("--oracle", "--draft=tiny/draft_model")], ids=["baseline", "oracle"])
def test_the_client_in_this_process_is_judged(examples, scorer):
    args = json.dumps({"draft": "tiny/draft_model"})
    engine = ("--engine=my_client:LocalClient", "--model=tiny/dense", f"--candidate-args={args}")
    assert_passes(examples, *SUITE, *engine, *scorer)


def test_the_oracle_sees_that_a_server_runs_another_drafter(examples):
    engine = ("--engine=my_client:LocalClient", '--candidate-args={"draft": "tiny/draft_model"}', "--model=tiny/dense")
    result = examples.cli("run", *engine, "--oracle", "--draft=tiny/dense", "test_alone")
    assert result.status == 1 and "the accepted drafts are not the oracle's" in result.out


def test_bundled_models_without_a_command_assume_no_graphs_and_need_no_flag_for_plain_runs(examples):
    config = 'engine = "my_client:LocalClient"\nbundled = true\ncandidate.args = { draft = "tiny/draft_model" }'
    (examples.root / "local.toml").write_text(config)
    cases = "test_prompts_shaped_like_a_step", "test_speculation_matches_plain[workload=short]"
    examples.cli("run", "--config=local.toml", "--report=out", *cases)
    assert list(examples.verdicts().values()) == ["unsupported", "passed"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_users_suites_run_beside_the_bundled_ones(examples, workers):
    both = ("--suites=my_suites", "--suites=bundled")
    ours, theirs = (examples.cli("list", flag).out.split() for flag in reversed(both))
    assert examples.cli("list", *both).out.split() == ours + theirs and ours == examples.cli("list").out.split()
    assert_passes(examples, *both, f"--workers={workers}", "--report=out", "test_alone", "test_limit_is_kept[default]")
    assert [case["id"].partition("/")[0] for case in examples.report()["cases"]] == ["my_suites", "suites"]


def test_the_http_client_is_held_to_the_oracle_on_the_bundled_models(examples):
    assert_passes(examples, "--config=my_engine.toml", "--report=out", "test_alone")


def test_the_example_client_passes_its_own_tests(examples, pytester, monkeypatch):
    monkeypatch.chdir(examples.root)
    result = pytester.runpytest_inprocess(examples.root / "test_my_client.py")
    result.assert_outcomes(passed=9, skipped=6)


def test_the_oracle_is_not_given_a_guessed_precision(examples):
    client = examples.root / "my_client.py"
    (examples.root / "vague.py").write_text(client.read_text().replace('"float32"', "None"))
    engine = ("--engine=vague:LocalClient", '--candidate-args={"draft": "tiny/draft_model"}', "--model=tiny/dense")
    result = examples.cli("run", *engine, "--oracle", "test_alone")
    assert result.status == 2 and "give --precision" in result.out + result.err


def test_the_oracle_flag_needs_a_server(examples):
    result = examples.cli("run", "--oracle", "test_alone")
    assert result.status == 2 and "--oracle is for a server" in result.out + result.err


def test_a_plain_run_on_a_fixed_server_does_not_assume_its_settings(examples):
    (examples.root / "plain").mkdir()
    (examples.root / "plain" / "test_plain.py").write_text(
        "from dataclasses import replace\n"
        "def test_chunks(run, settings, workloads):\n"
        "    run(replace(settings, drafter=None, chunk_size=8), workloads['short'])\n"
    )
    engine = ("--engine=my_client:LocalClient", '--candidate-args={"draft": "tiny/draft_model"}', "--model=tiny/dense")
    examples.cli("run", *engine, "--oracle", "--suites=plain", "--report=out")
    assert examples.verdicts() == {"test_chunks": "unsupported"}
