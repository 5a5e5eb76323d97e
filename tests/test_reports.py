"""The formats of a report, and comparing two."""

import json
import random
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import Finding, Phase, Verdict
from specparity.harness.reports import junit, markdown, store, terminal
from specparity.harness.reports.compare import compare
from specparity.harness.reports.records import Case, Report, Shard

NASTY = "</pre><img src=x>\n```\n@everyone [x](http://example.com) \x1b[2J\x00\ud800 ]]> &amp;"
FINDING = Finding(Phase.VERIFY, "a token differs", actual=NASTY, actual_tokens=(1, 2))
RED = Report(
    cases=(
        Case("suites/test_a.py::test_x[topk=2]", Verdict.FAILED, NASTY, NASTY, FINDING, "specparity run x"),
        *(Case(f"suites/test_a.py::test_{verdict}", verdict, NASTY, outputs=("a",)) for verdict in Verdict),
    ),
    environment={"model": NASTY},
    problems=(NASTY,),
    shard=Shard(1, 2, "abc"),
)


def test_a_report_reads_back_as_written(tmp_path):
    store.write(RED, tmp_path, previous=Report())
    assert store.load(tmp_path) == RED
    assert {path.name for path in tmp_path.iterdir()} == {"report.json", "junit.xml", "report.md", "report.html"}


def test_junit_is_well_formed_and_counts_every_verdict():
    suite = ElementTree.fromstring(junit.render(RED)).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["9", "3", "2", "2"]
    assert "</pre><img src=x>" in suite.find("testcase/failure").text


def test_markdown_keeps_text_in_code_blocks():
    page = MarkdownIt().render(markdown.render(RED, compare(Report(), RED)))
    assert "&lt;img src=x&gt;" in page
    assert "<img" not in page and "<a " not in page


def test_markdown_fits_a_comment():
    cases = tuple(Case(f"suites/test_a.py::test_{n}", Verdict.FAILED, str(n), "x" * 20_000) for n in range(3000))
    report = Report(cases, {"model": "x" * 99_999}, problems=("x" * 99_999,))
    assert len(markdown.render(report, compare(Report(), report))) < 60_000


def test_a_cause_names_the_axes_that_its_cases_share():
    ids = ("suites/test_a.py::test_x[graphs=True,topk=2]", "suites/test_b.py::test_y[graphs=True]")
    text = terminal.render(Report(tuple(Case(id, Verdict.FAILED, finding=FINDING) for id in ids)))
    assert text.startswith(f"FAILED: 2 cases, all with graphs=True\n  {ids[1]}\n")


def test_each_cell_is_told_whether_its_kernel_is_bit_identical():
    cases = (
        Case("suites/test_a.py::test_x", Verdict.PASSED, cell=f"--backend={backend}", evidence=evidence)
        for backend, identical in (("triton", 5), ("fused", 4))
        for evidence in ({Evidence.ATTENTION_ROWS: 5, Evidence.IDENTICAL_ROWS: identical},) * 2
    )
    text = terminal.render(Report(tuple(cases)))
    assert "attention with --backend=triton: bit-identical (10 of 10 rows" in text
    assert "attention with --backend=fused: within rounding of the oracle (8 of 10 rows" in text


def test_the_terminal_gets_no_control_character():
    assert all(line.isprintable() for line in terminal.render(RED).split("\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a report"),
        ("[]", "not a report"),
        ('{"schema": 2}', "schema 2"),
        (json.dumps(store.to_json(RED))[:-40], "not a report"),
        (json.dumps(store.to_json(RED)).replace('"drafted": 0', '"drafted": "x"'), "not a report"),
        (json.dumps(store.to_json(RED)).replace('"drafted": 0', '"drafted": -1'), "a negative count"),
        (json.dumps(store.to_json(RED)).replace('"cell": ""', '"cell": null'), "of the wrong kind"),
        (json.dumps(store.to_json(RED)).replace('"count": 2', '"count": []'), "not a report"),
    ],
    ids=["empty", "list", "newer", "cut", "types", "negative", "cell", "shard"],
)
def test_a_damaged_report_is_one_line(project, text, cause):
    (project.root / "report.json").write_text(text)
    result = project.cli("compare", ".", ".")
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert cause in result.err


def run_of(count=1, outside=True, **counts):
    counts = {"verdict": Verdict.PASSED, "outputs": ("a",), **counts}
    return Report(tuple(Case(f"suites/test_a.py::test_{n}", **counts) for n in range(count)), outside=outside)


def regressions(old, new):
    return sorted({change.kind for change in compare(old, new) if change.regression})


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (run_of(), []),
        (run_of(2), []),
        (run_of(0), ["vanished"]),
        (run_of(verdict=Verdict.FAILED), ["new failure"]),
        (run_of(verdict=Verdict.ENGINE_ERROR), ["new failure"]),
        (run_of(verdict=Verdict.NOT_EXERCISED), ["no longer exercised"]),
        (run_of(verdict=Verdict.UNSUPPORTED), ["no longer exercised"]),
        (run_of(verdict=Verdict.WAIVED), []),
        (run_of(outputs=("b",)), ["outputs changed"]),
        (run_of(outputs=("b",), verdict=Verdict.WITHIN_NOISE), []),
        (replace(run_of(outputs=("b",)), environment={"seed": "1"}), []),
        (replace(run_of(), complete=False), ["incomplete"]),
    ],
)
def test_regressions(new, expected):
    assert regressions(run_of(), new) == expected


def test_a_fall_counts_only_when_it_is_significant():
    def fall(count, old, new, **keywords):
        return regressions(*(run_of(count, accepted=accepted, drafted=100, **keywords) for accepted in (old, new)))

    assert fall(1, 60, 50) == fall(50, 50, 60) == []
    assert fall(1, 80, 5) == fall(10, 60, 40) == ["fall in acceptance"]
    assert fall(20, 60, 58) == ["fall in acceptance"], "small, but in every case"
    assert fall(1, 60, 58, outside=False) == ["fall in acceptance"], "the reference engine repeats exactly"
    hits = (run_of(5, cached_tokens=cached, prompt_tokens=2000) for cached in (1000, 500))
    assert regressions(*hits) == ["fall in cache hits"]


def test_one_case_that_loses_its_acceptance_shows_among_many():
    old = run_of(200, accepted=150, drafted=200)
    new = replace(old, cases=(replace(old.cases[0], accepted=10), *old.cases[1:]))
    assert [change.subject for change in compare(old, new)] == [old.cases[0].id]


def test_chance_alone_raises_no_alarm():
    rng = random.Random(0)

    def noisy():
        cases = run_of(20, drafted=120).cases
        accepted = (sum(rng.choice((0, 0, 1, 3, 3)) for _ in range(40)) for _ in cases)
        return Report(tuple(replace(case, accepted=next(accepted)) for case in cases), outside=True)

    assert not any(regressions(noisy(), noisy()) for _ in range(200))


def test_compare_exits_with_its_answer(project):
    for name, report in {"old": run_of(), "new": run_of(verdict=Verdict.FAILED), "empty": run_of(0)}.items():
        store.write(report, project.root / name)
    assert project.cli("compare", "old", "new").out.startswith("new failure: suites/test_a.py::test_0\n")
    pairs = [("old", "new"), ("new", "old"), ("empty", "empty")]
    assert [project.cli("compare", *pair).status for pair in pairs] == [1, 0, 3]


def test_an_intended_change_of_outputs_is_accepted_by_name_and_shown(project):
    def status(new, *flags):
        store.write(replace(old, cases=new), project.root / "new")
        return project.cli("compare", "old", "new", *flags)

    old = run_of(2, outside=False, accepted=60, drafted=100)
    store.write(old, project.root / "old")
    first, second = (replace(case, outputs=("b",), accepted=50) for case in old.cases)
    result = status((first, old.cases[1]), "--accept-outputs=test_0")
    assert result.status == 0 and "accepted: outputs changed: suites/test_a.py::test_0" in result.out
    assert "accepted: fall in acceptance" in result.out and "2 changes accepted" in result.out
    assert status((first, second), "--accept-outputs=test_0").status == 1
    assert status((first, second), "--accept-outputs=all").status == 0
    assert status((first, second), "--accept-outputs=tpyo").status == 2
    for other in ({"verdict": Verdict.FAILED}, {"outputs": ("a",)}):
        assert status((first, replace(second, **other)), "--accept-outputs=all").status == 1


def test_what_an_engine_lacks_takes_one_line_unless_a_flag_supplies_it():
    lacks = ("trace", "trace", "stop tokens", "lora; it needs --lora")
    report = run_of(len(lacks))
    cases = [
        replace(case, verdict=Verdict.UNSUPPORTED, reason=f"mine does not offer {lack}")
        for case, lack in zip(report.cases, lacks, strict=True)
    ]
    lines = [line for line in terminal.render(replace(report, cases=cases)).splitlines() if "not judged" in line]
    assert lines[0] == "not judged (unsupported): mine does not offer trace (2), stop tokens (1)"
    assert len(lines) == 2 and lines[1].endswith("it needs --lora")
