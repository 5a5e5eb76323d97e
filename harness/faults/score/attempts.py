"""One case for each of many faults, in this process and after one collection."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace

import pytest

from specparity.engine.errors import insist
from specparity.harness.options import Options
from specparity.harness.plugin import workers
from specparity.harness.plugin.recorder import Recorder
from specparity.harness.reports.records import Case
from specparity.harness.runner import run_pytest
from specparity.harness.selection.ids import BUNDLED_SUITES, case_id
from specparity.harness.stash import OPTIONS


class _Attempts(Recorder):
    def __init__(self, options: Options, plan: Mapping[str, str], on_case: Callable[[str, Case], None]) -> None:
        super().__init__(options)
        self._plan, self._on_case, self._stdout = plan, on_case, sys.stdout

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[workers.PLAN] = {"ids": tuple(dict.fromkeys(self._plan.values()))}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {case_id(item.nodeid): item for item in session.items}
        for name, id in self._plan.items():
            session.config.stash[OPTIONS] = self.options = replace(self.options, faults=(name,))
            # With no next item the session's fixtures end, so no subject or baseline outlives its fault.
            session.config.hook.pytest_runtest_protocol(item=items[id], nextitem=None)
            if self.problems:
                break
            with redirect_stdout(self._stdout):
                self._on_case(name, self.cases.pop(id))
        return True


def attempt(options: Options, plan: Mapping[str, str], on_case: Callable[[str, Case], None]) -> None:
    """`plan` gives a case id for each fault's name."""
    if plan:
        attempts = _Attempts(options, plan, on_case)
        code, _ = run_pytest(options, BUNDLED_SUITES, attempts)
        insist(not attempts.problems, "; ".join(attempts.problems))
        if code == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
