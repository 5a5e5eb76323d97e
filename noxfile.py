"""The project's sessions. `./run NAME` runs one in .venv; arguments after `--` go to the session's main command."""

import argparse
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).resolve().parent
FOLDERS = ("kernels", "engine", "harness", "suites", "golden")
SCRIPT_FOLDERS = ("benchmarks", "findings", "rigs", "tools")
LINKS = ROOT / ".nox" / "links"
PINS = ROOT / "requirements-dev.txt"
TORCH = next(line for line in PINS.read_text().splitlines() if line.startswith("torch=="))
SPECPARITY = ("-m", "specparity.harness.cli")
GPU_CELLS = (("float32", "triton"), ("bfloat16", "triton"), ("float16", "triton"), ("bfloat16", "fused"))


def links() -> str:
    """A folder in which `specparity/` links to the real packages, for tools that do not follow package-dir."""
    (LINKS / "specparity").mkdir(parents=True, exist_ok=True)
    for folder in FOLDERS:
        link = LINKS / "specparity" / folder
        if not link.is_symlink():
            link.symlink_to(os.path.relpath(ROOT / folder, link.parent))
    return str(LINKS)


def this_python() -> str:
    """For --no-venv, which installs nothing: a checkout that is not installed is found through its links."""
    if importlib.util.find_spec("specparity") is None:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (links(), os.environ.get("PYTHONPATH"))))
    return sys.executable


def python(session: nox.Session) -> str:
    """An interpreter with the development set."""
    if session.venv_backend == "none":
        return this_python()
    session.install(TORCH)
    session.install("--requirement", str(PINS))
    session.install("--no-build-isolation", "--editable", ".")
    return str(Path(session.bin) / "python")


def split_report(session: nox.Session, default: str) -> tuple[Path, list[str]]:
    """The folder that `--report` names, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--report", type=Path, default=ROOT / "reports" / default)
    known, rest = parser.parse_known_args(session.posargs)
    return known.report.resolve(), rest


@nox.session
def cpu(session: nox.Session) -> None:
    """The suites on the reference engine, on the CPU."""
    session.run(python(session), *SPECPARITY, "run", *session.posargs)


class GpuCells:
    """Runs the selected cells side by side, each with its share of the workers.

    A worker imports torch, makes a CUDA context and compiles its kernels before its first case. One cell after
    another would pay for that four times over.
    """

    def __init__(self) -> None:
        self.python = ""
        self.runs: dict[str, tuple[subprocess.Popen[bytes], Path]] = {}

    def start(self, session: nox.Session) -> None:
        hardware = runpy.run_path(str(ROOT / "harness" / "core" / "hardware.py"))
        if not hardware["gpus"]():
            sys.exit(f"nox -s gpu: {hardware['NO_GPU']}; `./run cpu` runs the same suites without one")
        self.python = this_python() if "--no-venv" in sys.argv else self.install(session)
        # nox has no public way to ask which cells were selected.
        selected = {runner.friendly_name for runner, on in session._runner.manifest.list_all_sessions() if on}
        cells = [cell for cell in GPU_CELLS if f"gpu({'-'.join(cell)})" in {session.name, *selected}]
        workers = max(1, hardware["default_workers"]("cuda") // len(cells))
        report, args = split_report(session, "gpu")
        for dtype, backend in cells:
            folder = report / f"{dtype}-{backend}"
            folder.mkdir(parents=True, exist_ok=True)
            cell = ("--device=cuda", f"--dtype={dtype}", f"--backend={backend}", f"--report={folder}")
            command = [self.python, *SPECPARITY, "run", *cell, f"--max-workers={workers}", *args]
            with (folder / "run.log").open("wb") as log:
                self.runs[folder.name] = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT), folder
        session.log(f"started {len(cells)} cells with {workers} workers each; their logs are in {report}")

    @staticmethod
    def install(session: nox.Session) -> str:
        """One environment for all cells, apart from the CPU's so that neither spoils the other's torch."""
        python = str(ROOT / ".nox" / "gpu" / "bin" / "python")
        session.run(sys.executable, "-m", "venv", str(ROOT / ".nox" / "gpu"))
        session.run(python, "-m", "pip", "install", "--quiet", "--editable", ".")
        return python


gpu_cells = GpuCells()


@nox.session(venv_backend="none")
@nox.parametrize("dtype,backend", GPU_CELLS, ids=["-".join(cell) for cell in GPU_CELLS])
def gpu(session: nox.Session, dtype: str, backend: str) -> None:
    """The suites on the reference engine, on a GPU."""
    if not gpu_cells.runs:
        gpu_cells.start(session)
        session.notify("gpu-report", session.posargs)
    process, folder = gpu_cells.runs[f"{dtype}-{backend}"]
    status = process.wait()
    print((folder / "run.log").read_text(errors="replace"), end="", flush=True)
    if status:
        session.error(f"specparity run exited with status {status}")


@nox.session(name="gpu-report", venv_backend="none")
def gpu_report(session: nox.Session) -> None:
    """Merges the reports of the gpu cells. It follows them by itself."""
    if not gpu_cells.runs:
        session.error("no gpu cell has run")
    if any(arg.startswith("--shard") for arg in session.posargs):
        session.skip("merge these cells' folders with those of the other shards")
    folders = [str(folder) for _, folder in gpu_cells.runs.values()]
    session.run(gpu_cells.python, *SPECPARITY, "merge", *folders, f"--report={split_report(session, 'gpu')[0]}")


@nox.session
def tests(session: nox.Session) -> None:
    """Our own tests, then the suites. With arguments, which go to pytest, only the tests."""
    interpreter = python(session)
    args = session.posargs or ["--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile"]
    session.run(interpreter, "-m", "pytest", *args, env={"OMP_NUM_THREADS": "1"})
    if not session.posargs:
        session.run(interpreter, *SPECPARITY, "run", "--report=reports/tests")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, and strict mypy."""
    interpreter = python(session)
    session.run(interpreter, "-m", "ruff", "check")
    session.run(interpreter, "-m", "ruff", "format", "--check")
    scripts = [f"--package={name}" for name in SCRIPT_FOLDERS]
    # Away from the root, where `kernels` and the others would be found under a second name.
    with session.chdir(links()):
        for name in (*SCRIPT_FOLDERS, "noxfile.py"):
            if not Path(name).is_symlink():
                Path(name).symlink_to(os.path.relpath(ROOT / name))
        config = f"--config-file={ROOT / 'pyproject.toml'}"
        session.run(interpreter, "-m", "mypy", config, "--package=specparity", "--module=noxfile", *scripts)


@nox.session
def faults(session: nox.Session) -> None:
    """Plants each known fault and says what caught it."""
    session.run(python(session), *SPECPARITY, "faults", *session.posargs)


@nox.session
def mutants(session: nox.Session) -> None:
    """Mutates the engine and counts the mutants that the suites catch."""
    session.run(python(session), "-m", "tools.mutants", *session.posargs)


@nox.session
def golden(session: nox.Session) -> None:
    """Writes the snapshots again from the oracle."""
    update = ("suites/test_golden.py", "--snapshot-update", "--numprocesses=0")
    session.run(python(session), "-m", "pytest", *update, *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks: scaling on the CPU, then speed on a GPU. With arguments, which go to the latter, only that."""
    if not session.posargs:
        session.run(python(session), "-m", "benchmarks.scaling")
    session.run(python(session), "-m", "benchmarks", *session.posargs)


@nox.session
def engines(session: nox.Session) -> None:
    """Installs, starts and judges real engines."""
    session.run(python(session), "-m", "rigs", *session.posargs)


@nox.session
def servers(session: nox.Session) -> None:
    """The ready configurations, on the `sglang` and `vllm` that are on PATH. Arguments go to `specparity run`."""
    found = [engine for engine in ("sglang", "vllm") if shutil.which(engine)]
    if not found:
        session.error("neither sglang nor vllm is on PATH")
    on_gpu = runpy.run_path(str(ROOT / "harness" / "core" / "hardware.py"))["gpus"]()
    names = [engine + suffix for engine in found for suffix in (("", "-float32") if on_gpu else ("-cpu",))]
    specparity, (report, args) = (python(session), *SPECPARITY), split_report(session, "servers")
    with tempfile.TemporaryDirectory(prefix="specparity-models-") as models:
        session.run(*specparity, "models", models, silent=True)
        flags = {name: (f"--config={models}/{name}.toml", f"--report={report / name}") for name in names}
        red = [name for name in names if subprocess.call([*specparity, "run", *flags[name], *args])]
    if red:
        session.error(f"not green: {', '.join(red)}; the reports are in {report}")


def build_wheel(session: nox.Session, pip: tuple[str, ...], scratch: Path) -> Path:
    """From a copy of the tracked files, so that nothing left by an earlier build gets in."""
    for name in subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]:
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, scratch / "source" / name)
    session.run(*pip, "wheel", "--no-deps", f"--wheel-dir={scratch}", str(scratch / "source"))
    (ROOT / "dist").mkdir(exist_ok=True)
    return Path(shutil.copy(next(scratch.glob("*.whl")), ROOT / "dist"))


def copy_report(session: nox.Session, report: Path, folder: str) -> str:
    """The previous report may lie where the new one goes, and the new one would then be compared with itself."""
    file = report / "report.json" if report.is_dir() else report
    if not file.is_file():
        session.error(f"--previous: {file} does not exist")
    return shutil.copy(file, f"{folder}/previous.json")


def note_accepted(notes: Path, selectors: list[str]) -> None:
    """The release's notes list each change of outputs. This says which of them were intended."""
    lines = "".join(f"    {line}\n" for selector in selectors for line in selector.splitlines())
    with notes.open("a", encoding="utf-8") as file:
        file.write(f"\n#### Changes of outputs that were accepted\n\n{lines}")


@nox.session(venv_backend="none")
def release(session: nox.Session) -> None:
    """Validates the wheel outside the checkout. `--previous REPORT` names the last release's report."""
    report, args = split_report(session, "release")
    parser = argparse.ArgumentParser(prog="nox -s release --", allow_abbrev=False)
    parser.add_argument("--previous", type=Path, help="the previous release's report")
    parser.add_argument("--fault", action="append", default=[], help="score only this fault")
    parser.add_argument("--accept-outputs", action="append", default=[], help="cases whose outputs changed on purpose")
    known, selection = parser.parse_known_args(args)
    if known.accept_outputs and not known.previous:
        parser.error("--accept-outputs needs --previous")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    env = {"SPECPARITY_COMMIT": commit, "PYTHONPATH": None}
    with tempfile.TemporaryDirectory(prefix="specparity-release-") as scratch:
        previous = [copy_report(session, known.previous, scratch)] if known.previous else []
        session.run(sys.executable, "-m", "venv", f"{scratch}/venv")
        pip = (f"{scratch}/venv/bin/python", "-m", "pip", "--quiet")
        wheel = build_wheel(session, pip, Path(scratch))
        session.run(*pip, "install", TORCH)
        session.run(*pip, "install", f"{wheel}[transformers]")
        specparity = f"{scratch}/venv/bin/specparity"
        with session.chdir(scratch):
            earlier = [f"--previous={path}" for path in previous]
            session.run(specparity, "run", "--full", f"--report={report}", *earlier, *selection, env=env)
            session.run(specparity, "faults", *known.fault, f"--report={report}", env=env)
            if previous:
                accepted = [f"--accept-outputs={selector}" for selector in known.accept_outputs]
                session.run(specparity, "compare", *previous, str(report), *accepted, env=env)
                if accepted:
                    note_accepted(report / "report.md", known.accept_outputs)
    if not previous:
        session.warn("compared with no earlier release: pass --previous REPORT")
