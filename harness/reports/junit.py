"""JUnit XML, for CI systems."""

from collections.abc import Mapping
from xml.etree import ElementTree

from specparity.harness.core.text import printable
from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports import summary
from specparity.harness.reports.records import Case, Report

_TAGS = {
    Verdict.FAILED: "failure",
    Verdict.NOT_EXERCISED: "failure",
    Verdict.ENGINE_ERROR: "error",
    Verdict.WAIVED: "skipped",
    Verdict.UNSUPPORTED: "skipped",
}


def _child(parent: ElementTree.Element, tag: str, text: str = "", **attributes: str) -> ElementTree.Element:
    child = ElementTree.SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
    child.text = printable(text)
    return child


def _properties(parent: ElementTree.Element, values: Mapping[str, str]) -> None:
    properties = _child(parent, "properties")
    for name, value in values.items():
        _child(properties, "property", name=name, value=value)


def _case(suite: ElementTree.Element, case: Case) -> None:
    file, _, name = case.label.partition("::")
    element = _child(suite, "testcase", classname=file, name=name or file, time=f"{case.seconds:.3f}")
    _properties(element, {"verdict": case.verdict})
    if tag := _TAGS.get(case.verdict):
        text = "\n".join(filter(None, (case.detail, case.command and f"reproduce: {case.command}")))
        _child(element, tag, text, type=case.verdict, message=case.reason or case.verdict)


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = _child(root, "testsuite", name="specparity", time=f"{report.seconds:.3f}")
    _properties(suite, report.environment)
    for case in report.cases:
        _case(suite, case)
    if report.problems or not report.complete or not report.judged:
        # A reader of this file alone must see the run as red too.
        message = "; ".join([*report.problems, *summary.remarks(report)])
        _child(_child(suite, "testcase", classname="specparity", name="run"), "error", message=message)
    for count, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(count, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"
