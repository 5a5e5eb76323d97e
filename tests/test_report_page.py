"""The HTML report, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from specparity.harness.core.verdicts import Finding, Phase, Verdict
from specparity.harness.reports import store
from specparity.harness.reports.records import Case, Report

MARKUP = "<script>document.title = 'ran'</script><img src=x>"


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def show(browser, folder, report, previous=None):
    store.write(report, folder, previous)
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").as_uri())
    assert requests == [page.url]
    return page


def passing(count):
    ids = (f"suites/test_s{n % 10}.py::test_t{n % 50}[topk={n}]" for n in range(count))
    return tuple(Case(id, Verdict.PASSED, tokens_compared=10, accept_lengths={"0": 1, "2": 3}) for id in ids)


def test_a_green_page_shows_every_case(browser, tmp_path):
    page = show(browser, tmp_path, Report(passing(5000)))
    assert page.title() == "specparity: passed"
    assert page.inner_text("#headline").startswith("5,000 passed")
    assert (page.locator(".matrix a.passed").count(), page.locator(".cause").count()) == (5000, 0)
    assert page.inner_text("#depths").split() == ["1", "75.0%", "2", "75.0%"]


def test_a_red_page_leads_from_a_cell_to_its_failure(browser, tmp_path):
    old = passing(4)
    finding = Finding(
        Phase.VERIFY,
        "a token differs",
        actual=MARKUP,
        expected_tokens=(5, 6, 7),
        actual_tokens=(5, 9, 7),
        drawing="└─ 9",
    )
    failed = (Case(case.id, Verdict.FAILED, f'">{MARKUP}', str(finding), finding, f"run {case.id}") for case in old[2:])
    page = show(browser, tmp_path, Report((*old[:2], *failed), {"model": MARKUP}), Report(old))
    assert page.title() == "specparity: failed"
    assert (page.locator("script, img").count(), page.locator(".cause").count()) == (0, 1)
    assert "new failure (2)" in page.inner_text(".changes")
    page.locator(".matrix a.failed").last.click()
    failure = page.locator(":target")
    assert failure.is_visible()
    assert all(text in failure.inner_text() for text in (MARKUP, "└─ 9", f"run {old[3].id}"))
    assert failure.locator("mark").all_inner_texts() == ["6", "9"]


def test_a_page_of_5000_failures_stays_small_and_leads_to_each(browser, tmp_path):
    cases = (
        Case(c.id, Verdict.FAILED, f"cause {n % 50}", "a line\n" * 500, None, "rerun")
        for n, c in enumerate(passing(5000))
    )
    page = show(browser, tmp_path, Report(tuple(cases)))
    assert (tmp_path / "report.html").stat().st_size < 4_000_000
    assert page.locator(".cause > .failure").count() == 50
    assert "report.json" in page.inner_text("#abridged")
    assert not page.locator(".cause").last.is_visible()
    page.locator(".matrix a.failed").last.click()
    assert page.locator(":target").is_visible()
    assert page.inner_text(":target").split("\n")[1:] == ["cause 49", "rerun"]
