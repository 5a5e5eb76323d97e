"""The hooks of the process that reports: it gathers what every worker has found."""

import contextlib
import shlex
import sys
import time
from dataclasses import replace

import pytest

from specparity.engine.errors import InputError
from specparity.harness.core.case_id import only
from specparity.harness.core.options import Options, as_public_flags
from specparity.harness.core.text import for_log, one_line
from specparity.harness.core.verdicts import EngineError, Status, Verdict
from specparity.harness.plugin import outcomes, workers
from specparity.harness.plugin.outcomes import BadInput, Finished, Started, received
from specparity.harness.plugin.stash import ENVIRONMENT, OPTIONS
from specparity.harness.reports import store, terminal
from specparity.harness.reports.folder import held, named_folder
from specparity.harness.reports.records import BROKEN, HELD, Case, Report

_CRASH = "???"
"""The phase of the report that xdist makes up for a worker that died."""


class CaseCollector:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.cases: dict[str, Case] = {}
        self.problems: list[str] = []
        self.environment: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        self._started = time.monotonic()

    def id_of(self, nodeid: str) -> str | None:
        """The case id of a pytest node, or None for a test that is no case."""
        return self._ids.get(nodeid)

    def specparity_command(self, id: str, *flags: str) -> str:
        return shlex.join(["specparity", "run", only(id), *flags, *as_public_flags(self.options)])

    def command(self, id: str) -> str:
        if id.startswith("suites/"):
            return self.specparity_command(id)
        return shlex.join(["pytest", only(id), *(f"--specparity-{flag[2:]}" for flag in as_public_flags(self.options))])

    def record(self, case: Case) -> None:
        judged_well = case.verdict in (*HELD, Verdict.UNSUPPORTED)
        self.cases[case.id] = case if judged_well else replace(case, command=self.command(case.id))

    def refuse(self, line: str) -> None:
        """Notes bad input. Only the first line is kept, since every worker meets the same."""
        self.problems = self.problems or [line]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if isinstance(message := received(report), BadInput):
            self.refuse(message.line)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        message = received(report)
        if isinstance(message, Started):
            self._ids[report.nodeid] = message.id
        elif isinstance(message, Finished):
            self.environment |= message.environment
            self.record(message.case)
        elif isinstance(message, BadInput):
            self.refuse(message.line)
        elif str(report.when) == _CRASH and (id := self.id_of(report.nodeid)):
            self.record(outcomes.from_error(id, EngineError("the worker that ran this case died"), ""))

    def report(self, complete: bool) -> Report:
        return Report(
            cases=tuple(case for _, case in sorted(self.cases.items())),
            environment=self.environment,
            flags=as_public_flags(self.options),
            outside=self.options.outside,
            problems=tuple(self.problems),
            complete=complete,
            seconds=round(time.monotonic() - self._started, 2),
        )


class PytestCollector(CaseCollector):
    """The collector under plain pytest. It prints nothing in a run without cases."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config.stash[OPTIONS])
        self._config = config
        self._complete = False
        self._earlier = Report()

    def pytest_sessionstart(self) -> None:
        if folder := self._config.getoption("specparity_report"):
            stack = contextlib.ExitStack()
            self._config.add_cleanup(stack.close)
            try:
                stack.enter_context(held(folder))
                self._earlier = store.outdate(folder)
            except InputError as error:
                pytest.exit(f"specparity: {one_line(str(error))}", returncode=Status.BAD_INPUT)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Escapes a case's failure text, which holds model output, before pytest prints it."""
        super().pytest_runtest_logreport(report)
        if self.id_of(report.nodeid) is None:
            return
        if hasattr(report, "wasxfail"):
            report.wasxfail = for_log(report.wasxfail)
        if isinstance(report.longrepr, tuple):
            report.longrepr = (*report.longrepr[:2], for_log(report.longrepr[2]))
        elif (text := for_log(report.longreprtext)) != report.longreprtext:
            report.longrepr = text

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        finished = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._complete = finished and not (session.shouldfail or session.shouldstop or self.problems)
        if folder := self._config.getoption("specparity_report"):
            from specparity.harness.reports.provenance import provenance

            self.environment = provenance(self.options) | self.environment | self._config.stash[ENVIRONMENT]
            try:
                store.write(store.to_keep(self.report(self._complete), self._earlier), folder)
            except InputError as error:
                self.refuse(str(error))
        if self.problems:
            print(f"\nspecparity: {one_line(self.problems[0])}", file=sys.stderr)
            broken = any(case.verdict in BROKEN for case in self.cases.values())
            session.exitstatus = Status.FAILED if broken else Status.BAD_INPUT

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.cases:
            terminalreporter.section("specparity")
            terminalreporter.line(terminal.render_totals(self.report(self._complete)))


def outdate_if_refused(config: pytest.Config) -> None:
    """Marks an earlier report as stale if pytest refused its command line before any collector existed."""
    recorded = any(isinstance(plugin, CaseCollector) for plugin in config.pluginmanager.get_plugins())
    if recorded or workers.is_worker(config):
        return
    typed, _ = named_folder([str(word) for word in config.invocation_params.args], "--specparity-report")
    if folder := getattr(config.option, "specparity_report", None) or typed:
        with contextlib.suppress(InputError), held(folder):
            store.outdate(folder, "pytest's command line was refused")
