"""Write docs/api.md from the docstrings of the public interface: `python -m tools.api_reference`."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any

from specparity.engine import requests, scenario, trace
from specparity.harness import public, workloads
from specparity.harness.checks import judged_run
from specparity.harness.clients import queries
from specparity.harness.core import verdicts
from specparity.harness.core.evidence import FROM_OUTSIDE, Evidence
from specparity.harness.plugin import fixtures, serving
from specparity.harness.prompts import records
from specparity.harness.workloads import sizes

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """# Python reference

<!-- Written by `python -m tools.api_reference`. Edit the docstrings, and not this page. -->

Import every name from `specparity.harness`, unless its section says otherwise.
A class with fields is a dataclass, which takes them in the order shown. Change one with `dataclasses.replace`."""
STAND_INS = """A server shows less, so some evidence cannot be seen on it. The last column gives the weaker evidence
that is then required in its place, and the report names each such use."""
OF_CLIENTS = (
    "Client Connection EngineInfo Feature Call Row Passes Chat Message Refused Unsupported EngineError ClientTests"
)
OF_REQUESTS = "Request Sampling Output Acceptance Automaton Grammar Query Answer"
OF_SCENARIOS = "Scenario Submit Wait Abort Evict LoadAdapter UnloadAdapter Upkeep"
OF_SUITES = "matrix pairs each listed Settings Evidence"
SHOWN = {
    "ClientTests": "make_client make_speculating_client",
    "JudgedRun": "settings trace outputs stories evidence",
    "RequestStory": "request adapter output admissions tokens decodes plain_greedy ended_inside_a_run step_of",
}
"""For classes that also have members for specparity's own use, the members that users need."""


@dataclass(frozen=True)
class Definition:
    name: str
    node: ast.stmt
    doc: str


def definitions(body: list[ast.stmt]) -> Iterator[Definition]:
    """The public names of a module or a class. Python drops the docstrings of attributes, so this reads the source."""
    for node, after in zip_longest(body, body[1:]):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from (one for one in definitions(node.body) if one.doc)
            continue
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name, doc = node.name, ast.get_docstring(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target).removeprefix("self.")
            doc = ast.get_docstring(ast.Module([after], [])) if after else None
        else:
            continue
        if not name.startswith("_"):
            yield Definition(name, node, doc or "")


@cache
def parsed(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def find(module: ModuleType, name: str) -> Definition:
    """The definition of a name, in this module or in the one that it is imported from."""
    for node in parsed(module).body:
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find(import_module(str(node.module)), name)
    return next(one for one in definitions(parsed(module).body) if one.name == name)


def members(owner: Definition) -> list[Definition]:
    assert isinstance(owner.node, ast.ClassDef)
    found = definitions(owner.node.body)
    return [one for one in found if owner.name not in SHOWN or one.name in SHOWN[owner.name].split()]


def default(value: ast.expr) -> str:
    """A value as source, without the `field(...)` around a dataclass's default."""
    if not (isinstance(value, ast.Call) and ast.unparse(value.func) == "field"):
        return ast.unparse(value)
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in value.keywords}
    return given.get("default") or f"{given['default_factory']}()"


def signature(one: Definition) -> str:
    node = one.node
    if isinstance(node, ast.AnnAssign):
        value = f" = {default(node.value)}" if node.value and isinstance(node.target, ast.Name) else ""
        return f"{one.name}: {ast.unparse(node.annotation)}{value}"
    if isinstance(node, ast.Assign):
        return f"{one.name} = {default(node.value)}"
    assert isinstance(node, ast.FunctionDef) and node.returns
    decorators, returns = " ".join(map(ast.unparse, node.decorator_list)), ast.unparse(node.returns).strip("'")
    if "property" in decorators:
        return f"{one.name}: {returns} (read-only)"
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{'classmethod ' if 'classmethod' in decorators else ''}{one.name}({arguments}) -> {returns}"


def table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = list(columns)
    lines = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in (head, ["---"] * len(head), *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def on_a_server(evidence: Evidence) -> str:
    if evidence not in FROM_OUTSIDE:
        return ""
    return " and ".join(f"`{one.name}`" for one in FROM_OUTSIDE[evidence]) or "Nothing: the report says it was not seen"


@dataclass
class Page:
    blocks: list[str] = field(default_factory=list)
    undescribed: list[str] = field(default_factory=list)

    def add(self, *blocks: str) -> None:
        self.blocks += blocks

    def described(self, name: str, doc: str | None) -> str:
        if not doc:
            self.undescribed.append(name)
        return doc or ""

    def entries(self, module: ModuleType, names: Iterable[str]) -> None:
        for name in names:
            one, value = find(module, name), getattr(module, name)
            self.add(f"### {name}")
            if isinstance(one.node, ast.ClassDef):
                self.add(self.described(name, one.doc))
                self.members(one, value)
            else:
                code = f"{name} = {value!r}" if isinstance(value, tuple) else signature(one)
                self.add(f"```python\n{code}\n```", self.described(name, one.doc))

    def members(self, owner: Definition, kind: Any) -> None:
        own = members(owner)
        if kind is workloads.Workloads:
            own = members(find(workloads, "Builder")) + own
        if kind is Evidence:  # Most values say what is counted.
            counts = ([f"`{one.name}`", kind[one.name], one.doc, on_a_server(kind[one.name])] for one in own)
            self.add(
                STAND_INS, table(("Member", "Counts, as reports name it", "That is", "Stand-in on a server"), counts)
            )
            return
        docs = [self.described(f"{owner.name}.{one.name}", one.doc) for one in own]
        if issubclass(kind, StrEnum):
            rows = ([f"`{one.name}`", f"`{kind[one.name]}`", doc] for one, doc in zip(own, docs, strict=True))
            self.add(table(("Member", "Value", "Meaning"), rows))
        elif own:
            self.add(table(("Member", "Meaning"), zip((f"`{signature(one)}`" for one in own), docs, strict=True)))

    def listing(self, title: str, column: str, docs: Iterable[tuple[str, str | None]]) -> None:
        rows = [(f"`{name}`", self.described(name, doc)) for name, doc in docs]
        self.add(f"### {title}", table((column, "Meaning"), rows))


def build() -> Page:
    page = Page()
    page.add("## Writing a client")
    page.entries(public, OF_CLIENTS.split())
    page.entries(records, ["Tokenizer"])
    page.add("## Requests and outputs")
    page.entries(public, OF_REQUESTS.split())
    page.entries(queries, ["Choice"])
    page.add("## Scenarios")
    page.entries(public, OF_SCENARIOS.split())

    page.add("## Writing a suite", "A suite is a pytest file. Its tests take these fixtures as arguments.")
    functions = (
        one
        for one in definitions([*parsed(fixtures).body, *parsed(serving).body])
        if isinstance(one.node, ast.FunctionDef)
    )
    ours = ((one.name, one.doc) for one in functions if not one.name.startswith(("pytest_", "specparity_")))
    page.listing("Fixtures", "Fixture", ours)
    page.entries(public, OF_SUITES.split())
    placed = f"{OF_CLIENTS} {OF_REQUESTS} {OF_SCENARIOS} {OF_SUITES}".split()
    page.entries(public, sorted(set(public.__all__) - set(placed), key=lambda name: (name.isupper(), name)))

    page.add("## What the fixtures give", "These classes need no import.")
    page.entries(judged_run, ["JudgedRun", "RequestStory"])
    page.entries(workloads, ["Workloads"])
    named = ((name, inspect.getdoc(make)) for name, make in workloads.NAMED.items())
    page.listing("Named workloads", "`workloads[...]`", named)
    page.entries(records, ["Prompts"])
    page.entries(sizes, ["Reach"])
    page.add("## Verdicts and phases", "Reports name these by their values.")
    page.entries(verdicts, ["Verdict", "Phase"])

    page.add("## The trace", "Import these from `specparity.engine.trace`. An `Array` is a NumPy array.")
    events = (kind.__name__ for kind in trace.Event.__subclasses__() if kind.__module__ == trace.__name__)
    page.entries(trace, ["Trace", "Event", *events, "DraftTree", "GraphKey"])
    page.add("## Type aliases", "These are short names in the signatures above, and need no import.")
    page.entries(requests, ["Tokens", "FinishReason"])
    page.entries(scenario, ["ScenarioEvent", "CacheName", "UpkeepKind"])
    page.entries(trace, ["GraphKind", "Ending", "EvictionCause"])
    return page


def text(page: Page) -> str:
    titles = [block.removeprefix("## ") for block in page.blocks if block.startswith("## ")]
    contents = "\n".join(f"- [{title}](#{title.lower().replace(' ', '-')})" for title in titles)
    return "\n\n".join([HEAD, contents, *page.blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(build()), encoding="utf-8")
