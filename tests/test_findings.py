"""The page of findings agrees with its scripts, and what those share works."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from findings.common import DidNotStart, serve

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
SCRIPTS = sorted(path for path in (ROOT / "findings").glob("[!_]*_*.py"))


def test_the_page_links_each_script_once():
    assert sorted(re.findall(r"\(\.\./findings/(\w+\.py)\)", PAGE)) == [path.name for path in SCRIPTS]


def test_the_counts_are_those_of_the_rows():
    tables = [re.findall(r"^\|.*\.py\) \|$", part, re.MULTILINE) for part in PAGE.split("\n## ")[3:-1]]
    counts = [[sum(mark in row for row in rows) for mark in ("", "None found", "†")] for rows in tables]
    stated = [list(map(int, row)) for row in re.findall(r"\| (\d+) \| (\d+) \| (\d+) \|", PAGE)]
    assert stated == [*counts, list(map(sum, zip(*counts, strict=True)))]


def test_each_script_names_its_models_and_none_imports_ours():
    assert all("\nModels: " in ast.get_docstring(ast.parse(path.read_bytes())) for path in SCRIPTS)
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "findings").glob("*.py"))
    assert not any(re.search(r"^ *(from|import) (specparity|rigs)", source, re.MULTILINE) for source in sources)


@pytest.mark.parametrize(("result", "status"), [("1, 2", 1), ("1, 1", 0), ("1 / 0", 2)])
def test_the_status_says_whether_the_bug_shows(tmp_path, result, status):
    script = f"from findings.common import main\nmain(lambda: ({result}))"
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True).returncode == status


def test_a_server_is_up_only_inside_its_block():
    program = (
        "import runpy, sys; sys.argv[1] = '--bind'; del sys.argv[3]; runpy.run_module('http.server', None, '__main__')"
    )
    with serve(f'{sys.executable} -c "{program}"', "/") as server:
        assert server.outcome("/absent").startswith("HTTP 404")
    assert server.outcome("/") == "no answer"


def test_a_server_that_does_not_start_gives_its_log():
    with pytest.raises(DidNotStart, match="no model"), serve("sh -c 'echo no model' sh"):
        pytest.fail("it was taken to be up")
