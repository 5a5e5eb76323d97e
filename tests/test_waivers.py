"""Known failures."""

import pytest

SUITE = """
    @cells("topk=2", "topk=4")
    def test_stop(cell):
        if cell == "topk=2":
            raise Failure(Finding(Phase.STOP, "text after the stop string"))
    def test_idle(): raise NotExercised("never drafted")
"""
WAIVER = '[[waiver]]\ncases = "test_stop"\nreason = "known"\nlink = "https://example.com/1"\n'


def run(project, text, *args, encoding="utf-8"):
    project.suite("a", SUITE)
    (project.root / "known.toml").write_bytes(text.encode(encoding))
    return project.run("--waivers=known.toml", *args)


def test_a_waived_failure_is_listed_and_a_passing_one_is_flagged(project):
    result = run(project, "\ufeff" + WAIVER.replace("\n", "\r\n") + 'expires = "2999-01-01"', "test_stop", "-x")
    assert (result.status, project.report()["summary"]["verdicts"]) == (0, {"passed": 1, "waived": 1})
    assert "waived: 1 case of a: known (https://example.com/1, until 2999-01-01)" in result.out
    assert "passes again: 1 case under the waiver known" in result.out and "still needed for 1 other" in result.out


@pytest.mark.parametrize("expires", ["29990101", '"2999-W01-2"', "2999-01-01T10:00:00"])
def test_any_iso_date_is_an_expiry(project, expires):
    assert "until 2999-01-01" in run(project, f"{WAIVER}expires = {expires}", "test_stop").out


def test_an_expired_waiver_waives_nothing(project):
    result = run(project, WAIVER + "expires = 2020-01-01")
    assert result.status == 1
    assert "its waiver has expired" in result.out


@pytest.mark.parametrize(("claim", "status"), [("after the stop", 0), ("another bug", 1)])
def test_a_claim_keeps_other_failures_red(project, claim, status):
    assert run(project, f'{WAIVER}claim = "{claim}"', "test_stop").status == status


def test_a_claim_that_only_looks_right_is_shown_as_typed(project):
    result = run(project, f'{WAIVER}claim = "after the\xa0stop"', "test_stop")
    assert result.status == 1 and r"its waiver is for another claim: 'after the\xa0stop'" in result.out


def test_a_case_that_was_not_exercised_cannot_be_waived(project):
    assert run(project, WAIVER.replace("test_stop", "*")).status == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WAIVER.replace("link", "url"), "unknown key 'url'"),
        (WAIVER.replace('"known"', '" "'), "waiver 1: it needs a reason"),
        (WAIVER.replace('"test_stop"', "3"), "cases must be a string or a list"),
        (WAIVER.replace("[[waiver]]", "[waiver]"), "its own [[waiver]] line"),
        (WAIVER.replace("[[waiver]]", "[[waivers]]"), "its own [[waiver]] line"),
        (WAIVER + 'expires = "01/02/2027"', "is not a date"),
        (WAIVER + "expires = 0", "is not a date"),
        (WAIVER + "expires =", "not valid TOML"),
        (WAIVER.replace("reason = ", "reason =\xa0"), "a no-break space stands there"),
        (WAIVER.replace('"known"', "\u201cknown\u201d"), "a left double quotation mark"),
        ("schema = 2", "schema 2"),
    ],
)
def test_a_bad_file_is_one_line(project, text, cause):
    result = run(project, text)
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert cause in result.err
