"""Which folder may import which, and what must work without torch or triton."""

import ast
import json
import subprocess
import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import pytest

from specparity import harness

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("kernels", "engine", "harness", "suites", "golden")
RECORDS = tuple(f"engine.{name}" for name in ("errors", "settings", "requests", "scenario", "constraints", "trace"))
PACKAGES = {
    "core": "",
    "prompts": "core",
    "oracle": "core",
    "selection": "core",
    "faults": "core",
    "workloads": "core prompts",
    "reports": "core selection",
    "clients": "core prompts",
    "adapters": "clients",
    "baseline": "core prompts clients",
    "checks": "core prompts oracle workloads",
    "drivers": "core prompts clients checks faults",
    "judging": "core prompts oracle workloads faults clients baseline checks drivers",
    "plugin": "core selection reports workloads clients checks drivers judging",
    "commands": "core prompts oracle selection faults workloads reports clients baseline checks drivers judging plugin",
}
"""Each package of the harness, and the earlier ones that it may import."""
LOOSE = {"__init__": "public", "public": "core prompts clients checks plugin", "cli": "core reports commands"}
MAY_IMPORT = {
    "kernels/*": ("kernels",),
    "engine/*": ("engine", "kernels"),
    "golden/families/*": ("golden",),
    "golden/*": ("golden", "harness", *RECORDS),
}
READ_THE_ENGINE = ("harness/drivers/reference/*", "harness/faults/*")


def allowed_in(file):
    if file.startswith("suites/"):
        return [f"harness.{name}" for name in harness.__all__]
    if not file.startswith("harness/"):
        return next(names for pattern, names in MAY_IMPORT.items() if fnmatch(file, pattern))
    own = Path(file).parts[1].removesuffix(".py")
    engine = ("engine", "kernels") if any(fnmatch(file, pattern) for pattern in READ_THE_ENGINE) else RECORDS
    recipes = ("golden.families",) if file == "harness/commands/models.py" else ()
    return (*engine, *recipes, *(f"harness.{name}" for name in (own, *(PACKAGES | LOOSE)[own].split())))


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
    allowed = allowed_in(file)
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
        ("engine/model.py", "import specparity.harness.core.verdicts"),
        ("kernels/interface.py", "from specparity.engine.errors import insist"),
        ("suites/test_x.py", "from specparity.harness.plugin.runner import Job"),
        ("engine/model.py", "import kernels"),
        ("harness/oracle/target.py", "from specparity.harness.drivers.reference.driver import Engine"),
        ("harness/drivers/served/driver.py", "from specparity.engine.engine import Engine"),
        ("harness/core/options.py", "from specparity.harness import commands"),
    ],
)
def test_a_breach_is_seen(file, source):
    assert list(breaches(source, file))


def test_the_packages_import_in_one_direction():
    order = list(PACKAGES)
    assert all(order.index(other) < order.index(name) for name in order for other in PACKAGES[name].split())
    assert {path.stem for path in (ROOT / "harness").glob("*.py")} == set(LOOSE)
    assert {path.parent.name for path in (ROOT / "harness").glob("*/__init__.py")} == set(PACKAGES)


def test_no_class_name_stands_for_two_things():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "harness").rglob("*.py"))
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} == set()


def reached_from(files):
    """Every file of ours that these import, directly or not. Importing a module runs its packages too."""
    reached, waiting = set(), list(files)
    while waiting:
        if (file := waiting.pop()) not in reached and (ROOT / file).is_file():
            reached.add(file)
            names = (name.split(".") for name in imports((ROOT / file).read_text(), file))
            paths = (
                "/".join(name[1:end]) for name in names if name[0] == "specparity" for end in range(2, len(name) + 1)
            )
            # harness/__init__.py loads the public names only when one is asked for.
            waiting += [path + end for path in paths if path != "harness" for end in (".py", "/__init__.py")]
    return reached


def test_the_oracle_reaches_no_engine_code():
    reached = reached_from(path.relative_to(ROOT).as_posix() for path in (ROOT / "harness" / "oracle").rglob("*.py"))
    records = {f"{name.replace('.', '/')}.py" for name in (*RECORDS, "engine.__init__")}
    assert {file for file in reached if not file.startswith(("harness/oracle/", "harness/core/"))} <= records
    assert "engine/engine.py" in reached_from(["harness/judging/by_oracle.py"])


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
        "from specparity.harness import cli; from specparity.harness.plugin import runner\n"
        "from specparity.harness.core import options; from specparity.harness.core.case_id import only\n"
        "ids = runner.collect(options.Options())[0]\n"
        "first = [next(only(id) for id in ids if f'/test_{n}' in id) for n in ('tree', 'graphs', 'lora', 'prefix')]\n"
        "sys.exit(cli.main(['run', '--workers=0', '--report=.', *first]))"
    )
    python(code, tmp_path)
    assert list(json.loads((tmp_path / "report.json").read_text())["summary"]["verdicts"]) == ["passed"]
