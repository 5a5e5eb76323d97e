"""The wheel, and the nox sessions that can be tried without a GPU."""

import contextlib
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from specparity.harness.core.verdicts import Verdict
from specparity.harness.reports import store
from specparity.harness.reports.records import Case, Report

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("kernels", "engine", "harness", "suites", "golden")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns(".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "noxfile.py", "requirements-dev.txt"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", *offline, "-w", folder, source], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_carries_every_file_under_one_name(source, wheel):
    files = [path for folder in FOLDERS for path in (source / folder).rglob("*") if path.is_file()]
    expected = {f"specparity/{path.relative_to(source)}" for path in files if path.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert any(name.endswith(".safetensors") for name in expected)


def test_case_ids_are_the_same_from_the_wheel(wheel, tmp_path):
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")

    def ids(**variables):
        code = "from specparity.harness import cli; cli.main(['list']); print(cli.__file__)"
        output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | variables)
        return output.decode().splitlines()

    *installed, location = ids(PYTHONPATH=str(tmp_path / "site"))
    assert Path(location).is_relative_to(tmp_path)
    assert installed == ids()[:-1] != []


def nox(source, *args):
    return subprocess.run([sys.executable, "-m", "nox", *args], cwd=source, capture_output=True, text=True)


def test_gpu_without_a_gpu_stops_before_installing(source, fake_gpus):
    fake_gpus()
    result = nox(source, "-s", "gpu")
    assert (result.returncode, result.stderr.count("no NVIDIA GPU")) == (1, 1)
    assert not (source / ".nox" / "gpu").exists()


def test_gpu_cells_have_their_own_outcomes_and_one_report(source, project, fake_gpus):
    fake_gpus("GPU-a")
    project.suite("a", 'def test_x(request): assert request.config.stash[OPTIONS].backend == "triton"')
    flags = [f"--suites={project.root / 'suites'}", f"--report={project.root / 'out'}", "--tx=popen"]
    result = nox(source, "--no-venv", "-s", "gpu(float16-triton)", "gpu(bfloat16-fused)", "--", *flags)
    assert result.returncode == 1
    assert "gpu(float16-triton): success" in result.stderr and "gpu(bfloat16-fused): aborted" in result.stderr
    assert {case["cell"]: case["verdict"] for case in project.report()["cases"]} == {
        "--dtype=float16 --backend=triton": "passed",
        "--dtype=bfloat16 --backend=fused": "failed",
    }


@pytest.fixture(scope="module")
def release():
    return runpy.run_path(str(ROOT / "noxfile.py"))["release"].func


@pytest.mark.parametrize(("accepted", "status"), [([], 1), (["--accept-outputs=test_x"], 0)])
def test_a_release_with_other_outputs_passes_only_if_they_are_accepted(project, release, monkeypatch, accepted, status):
    """The previous report lies where the new one goes. Only `compare` really runs."""
    out, statuses = project.root / "out", []

    def report(outputs):
        store.write(Report((Case("suites/test_a.py::test_x", Verdict.PASSED, outputs=(outputs,)),)), out)

    def run(program, command, *args, **keywords):
        if command == "run":
            report("new")
        if command == "compare":
            statuses.append(project.cli(command, *args).status)

    report("old")
    monkeypatch.setitem(release.__globals__, "build_wheel", lambda *args: "specparity.whl")
    monkeypatch.setattr(subprocess, "check_output", lambda *args, **keywords: "commit")
    release(SimpleNamespace(posargs=["--report=out", "--previous=out", *accepted], run=run, chdir=contextlib.chdir))
    assert statuses == [status]
    assert ("were accepted\n\n    test_x" in (out / "report.md").read_text()) == bool(accepted)
