"""Which folder may import which, and what must work without torch or triton."""

import ast
import json
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

from specparity import harness

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("kernels", "engine", "harness", "suites", "golden")
RECORDS = tuple(f"engine.{name}" for name in ("errors", "settings", "requests", "scenario", "constraints", "trace"))
MAY_IMPORT = {
    "kernels/*": ("kernels",),
    "engine/*": ("engine", "kernels"),
    "harness/adapters/reference*": ("harness", "golden", "engine"),
    "harness/faults/*": ("harness", "golden", "engine", "kernels"),
    "harness/attention*": ("harness", "golden", "kernels", *RECORDS),
    "harness/*": ("harness", "golden", *RECORDS),
    "golden/*": ("golden", "harness", *RECORDS),
}
"""The first pattern that fits a file counts."""


def imports(source, file):
    """Each imported name in full, wherever the statement stands."""
    package = ["specparity", *Path(file).parent.parts]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def breaches(source, file):
    public = [f"harness.{name}" for name in getattr(harness, "__all__", ())]
    allowed = public if file.startswith("suites/") else next(v for k, v in MAY_IMPORT.items() if fnmatch(file, k))
    for name in imports(source, file):
        top, _, rest = name.partition(".")
        if top in FOLDERS or (top == "specparity" and not any(f"{rest}.".startswith(f"{ok}.") for ok in allowed)):
            yield f"{file} imports {name}"


def test_each_folder_imports_only_what_it_may():
    files = [path.relative_to(ROOT).as_posix() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
    assert [breach for file in files for breach in breaches((ROOT / file).read_text(), file)] == []


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("harness/oracle/target.py", "def f():\n    from specparity.engine.model import Model"),
        ("harness/oracle/target.py", "from ...kernels import torch_backend"),
        ("harness/checks/tree.py", "from specparity import engine"),
        ("engine/model.py", "import specparity.harness.verdicts"),
        ("kernels/interface.py", "from specparity.engine.errors import insist"),
        ("suites/test_x.py", "from specparity.harness.runner import Job"),
        ("engine/model.py", "import kernels"),
    ],
)
def test_a_breach_is_seen(file, source):
    assert list(breaches(source, file))


def python(code, cwd):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_our_kernels_do_not_hide_the_package_that_transformers_needs():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    code = "from transformers import LlamaForCausalLM; import kernels; print(kernels.__file__)"
    assert "site-packages" in python(code, cwd=ROOT)


def test_collecting_every_case_imports_no_torch(tmp_path):
    code = (
        f"import sys; import {', '.join(f'specparity.{name}' for name in RECORDS)}\n"
        "from specparity.harness.cli import main\n"
        "assert main(['list', '--full']) == 0 and not {'torch', 'httpx', 'hypothesis'} & set(sys.modules)"
    )
    assert python(code, tmp_path).startswith("suites/test_")


def test_help_imports_nothing_heavy(tmp_path):
    code = (
        "import sys; from specparity.harness.cli import main\n"
        "main([]); print(sorted({'torch', 'numpy', 'pytest', 'httpx', 'hypothesis'} & set(sys.modules)))"
    )
    assert python(code, tmp_path) == "[]\n"


def test_the_cpu_selection_runs_without_triton(tmp_path):
    """One case each of trees, graphs, LoRA and prefixes."""
    code = (
        "import sys; sys.modules['triton'] = None\n"
        "from specparity.harness import cli, options, runner; from specparity.harness.selection.ids import only\n"
        "ids = runner.collect(options.Options())[0]\n"
        "first = [next(only(id) for id in ids if f'/test_{n}' in id) for n in ('tree', 'graphs', 'lora', 'prefix')]\n"
        "sys.exit(cli.main(['run', '--workers=0', '--report=.', *first]))"
    )
    python(code, tmp_path)
    assert list(json.loads((tmp_path / "report.json").read_text())["summary"]["verdicts"]) == ["passed"]
