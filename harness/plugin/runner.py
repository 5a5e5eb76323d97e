"""Runs pytest for the command line, apart from the configuration and plugins of any project around it."""

import contextlib
import io
import os
import shlex
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import BUNDLED_SUITES, PACKAGE, Suites
from specparity.harness.core.options import Options, as_pytest_flags
from specparity.harness.core.verdicts import Verdict
from specparity.harness.plugin import workers
from specparity.harness.plugin.collector import CaseCollector
from specparity.harness.plugin.stash import ENVIRONMENT
from specparity.harness.reports.records import RED, Case, Report

PLUGINS = ("xdist.plugin", "syrupy", "specparity.harness.plugin", "no:cacheprovider", "no:unraisableexception")
MOST_RESTARTS = 32
_OURS = Suites()
_PYTEST_BROKE = (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR)


@dataclass(frozen=True)
class Job:
    options: Options
    ids: tuple[str, ...]
    """The cases, in the order in which they run."""
    suites: Suites = _OURS
    required: tuple[str, ...] = ()
    waivers: Path | None = None
    workers: int = 0
    """Zero runs the cases in this process."""
    gateways: tuple[str, ...] = ()
    """xdist's `--tx` specifications, in place of local workers."""
    stop_at_first: bool = False


def run_pytest(options: Options, suites: Suites, plugin: object, *extra: str) -> tuple[int, str]:
    """pytest's exit code and what it would have printed."""
    folder = suites.folder.resolve()
    folders = (BUNDLED_SUITES, folder) if suites.with_bundled else (folder,)
    args = [
        f"--config-file={os.devnull}",
        f"--rootdir={folder.parent}",
        f"--confcutdir={folder}",
        # As an argument of its own, xdist would refuse to send the folder through a gateway.
        f"--override-ini=addopts={shlex.join(map(str, folders))}",
        "--disable-plugin-autoload",
        *(word for name in PLUGINS for word in ("-p", name)),
        "--import-mode=importlib",
        "--continue-on-collection-errors",
        "--tb=short",
        "--color=no",
        "--quiet",
        "-Wignore::pytest.PytestAssertRewriteWarning",
        *as_pytest_flags(options),
        *extra,
    ]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return int(pytest.main(args, plugins=[plugin])), output.getvalue()


class _IdCollector(CaseCollector):
    def __init__(self, options: Options, suites: Suites) -> None:
        super().__init__(options)
        self._suites = suites
        self.ids: list[str] = []
        self.broken: dict[str, str] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        super().pytest_collectreport(report)
        if report.failed:
            self.broken[report.nodeid] = report.longreprtext

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.ids = [self._suites.case_id(item.nodeid) for item in session.items]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.pluginmanager.import_plugin("specparity.harness.plugin.fixtures")


def collect(options: Options, suites: Suites = _OURS, *, to_run: bool = True) -> tuple[list[str], list[Case]]:
    """The id of every case, and an `engine_error` for each file that cannot be collected.

    The suites stay imported, so their assertions are rewritten now if this process is going `to_run` them.
    """
    collector = _IdCollector(options, suites)
    asserts = "--assert=rewrite" if to_run else "--assert=plain"
    code, output = run_pytest(options, suites, collector, "--collect-only", "--quiet", asserts)
    if collector.problems:
        raise InputError(collector.problems[0])
    if code == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if code in _PYTEST_BROKE:
        collector.broken[suites.folder.name] = output
    broken = [Case(id, Verdict.ENGINE_ERROR, "cannot be collected", text) for id, text in collector.broken.items()]
    return collector.ids, broken


class _JobCollector(CaseCollector):
    def __init__(self, job: Job, on_case: Callable[[Case], None], on_interrupt: Callable[[Report], object]) -> None:
        super().__init__(job.options)
        self._job, self._on_case, self._on_interrupt = job, on_case, on_interrupt
        self._plan = {"ids": job.ids, "required": job.required}
        self._stop_channels: list[Any] = []
        self._started_workers = False
        self.deaths_outside_cases = 0

    def id_of(self, nodeid: str) -> str:
        return self._job.suites.case_id(nodeid)

    def command(self, id: str) -> str:
        suites = self._job.suites
        bundled = suites.with_bundled and (PACKAGE / id.partition("::")[0]).is_file()
        return self.specparity_command(id, *([] if bundled else suites.flags))

    def record(self, case: Case) -> None:
        super().record(case)
        self._on_case(case)
        if self._job.stop_at_first and case.verdict in RED:
            self._stop_workers()

    def refuse(self, line: str) -> None:
        super().refuse(line)
        self._stop_workers()

    def so_far(self) -> Report:
        not_run = tuple(id for id in self._job.ids if id not in self.cases)
        return replace(self.report(complete=not not_run), not_run=not_run)

    def _stop_workers(self) -> None:
        while self._stop_channels:
            with contextlib.suppress(OSError):  # That worker has gone already.
                self._stop_channels.pop().send("stopped")

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[workers.PLAN] = self._plan

    def pytest_configure_node(self, node: Any) -> None:
        self._stop_channels.append(node.gateway.newchannel())
        node.workerinput[workers.INPUT] = {**self._plan, "stop": self._stop_channels[-1]}

    def pytest_testnodedown(self, error: object) -> None:
        self.deaths_outside_cases += error is not None

    def pytest_handlecrashitem(self) -> None:
        self.deaths_outside_cases -= 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        self._started_workers = True

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self._job.gateways and not self._started_workers:
            self.refuse(f"--tx: cannot start {' and '.join(self._job.gateways)}: {excinfo.exconly()}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        """Writes the report at once, since a CI runner may not wait for workers and servers to stop."""
        self._stop_workers()
        self._on_interrupt(self.so_far())

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        self.environment |= config.stash.get(ENVIRONMENT, {})


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def execute(
    job: Job,
    on_case: Callable[[Case], None] = lambda case: None,
    on_interrupt: Callable[[Report], object] = lambda report: None,
) -> Report:
    collector = _JobCollector(job, on_case, on_interrupt)
    if not job.ids:
        return collector.so_far()
    extra = [f"--tx={gateway}" for gateway in job.gateways or ([f"{job.workers}*popen"] if job.workers else [])]
    if extra:  # Work stealing hands out long stretches, so neighbours share a worker and its memoized oracle.
        extra += ["--dist=worksteal", f"--max-worker-restart={MOST_RESTARTS}"]
    if job.workers:  # glibc would otherwise return each step's large tensors to the kernel, and fault them in again.
        os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1073741824")
    if job.stop_at_first:
        extra.append("--exitfirst")
    if job.waivers:
        extra.append(f"--specparity-waivers={job.waivers.absolute()}")
    with _termination_as_interrupt():
        code, output = run_pytest(job.options, job.suites, collector, *extra)
    report = collector.so_far()
    if reason := _breakdown(report, code, collector.deaths_outside_cases):
        crash = Case(job.suites.folder.resolve().name, Verdict.ENGINE_ERROR, reason, f"{reason}\n{output.strip()}")
        return replace(report, cases=(*report.cases, crash))
    return report


def _breakdown(report: Report, code: int, deaths: int) -> str | None:
    """What went wrong with the run itself, where no case and no bad input accounts for it."""
    if report.problems:
        return None
    if deaths:
        return "a worker died outside any case"
    stopped = code == pytest.ExitCode.INTERRUPTED or any(case.verdict in RED for case in report.cases)
    if code in _PYTEST_BROKE or not (report.complete or stopped):
        return "pytest could not run the cases"
    return None
