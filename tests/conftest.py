"""A project with small fake suites, for the tests of the plugin and the command line."""

import json
import os
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from specparity.harness import cli

HEADER = """\
import os, time, pytest
from pathlib import Path
from specparity.engine.errors import InputError
from specparity.harness.plugin.stash import *
from specparity.harness.core.verdicts import *

pytestmark = pytest.mark.specparity_matrix

def cells(*ids):
    return pytest.mark.parametrize("cell", ids, ids=ids)

@pytest.fixture
def books(request):
    request.node.stash[LEDGER] = Ledger()
    return request.node.stash[LEDGER]
"""


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


class Project:
    def __init__(self, root: Path, capsys):
        self.root, self._capsys = root, capsys

    def suite(self, name, source):
        path = self.root / "suites" / f"test_{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(source))

    def cli(self, *args):
        status = cli.main([str(arg) for arg in args])
        for name in [name for name in sys.modules if name.partition(".")[0] == "suites"]:
            del sys.modules[name]
        return Result(status, *self._capsys.readouterr())

    def run(self, *args, report="out"):
        return self.cli("run", "--suites=suites", "--workers=0", f"--report={report}", *args)

    def list(self, *args):
        return self.cli("list", "--suites=suites", *args)

    def report(self, folder="out"):
        return json.loads((self.root / folder / "report.json").read_text())

    def cases(self, folder="out"):
        return {case["id"].partition("::")[2]: case for case in self.report(folder)["cases"]}

    def verdicts(self, folder="out"):
        return {name: case["verdict"] for name, case in self.cases(folder).items()}


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    return Project(tmp_path, capsys)


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    """Puts an nvidia-smi on PATH that lists the given GPUs."""

    def install(*names):
        script = tmp_path / "bin" / "nvidia-smi"
        script.parent.mkdir(exist_ok=True)
        script.write_text("#!/bin/sh\n" + "".join(f"echo {name}\n" for name in names))
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install
