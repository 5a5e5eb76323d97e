"""The hooks of a process that runs cases: it gives each a verdict, and pytest the outcome that goes with it."""

import os
from collections.abc import Generator
from dataclasses import replace
from datetime import date

import pytest

from specparity.engine.errors import InputError, insist
from specparity.harness.core import hardware
from specparity.harness.core.case_id import BUNDLED_SUITES, case_id
from specparity.harness.core.verdicts import Deferred, Failure, Ledger, NotExercised, Unsupported, Verdict
from specparity.harness.plugin import outcomes, workers
from specparity.harness.plugin.outcomes import BadInput, Finished, Started, attach, skip
from specparity.harness.plugin.rounds import Rounds
from specparity.harness.plugin.stash import ENVIRONMENT, LEDGER, MARK, OPTIONS
from specparity.harness.reports.records import RED, Case
from specparity.harness.reports.waivers import Waiver, read_waivers, waive, waivers_by_case
from specparity.harness.selection.selectors import Catalogue, named_groups

_SO_FAR = pytest.StashKey[Case | None]()
"""An item's case record so far. None once it has been deferred or has met bad input."""


def _id(item: pytest.Item) -> str:
    return case_id(item.nodeid, item.path)


class VerdictHooks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._planned = workers.planned_ids(config)
        self._required = workers.required_ids(config)
        self._waivers: dict[str, list[Waiver]] = {}
        self._rounds = Rounds()
        config.pluginmanager.register(self._rounds)

    def _is_case(self, item: pytest.Item) -> bool:
        marked = item.get_closest_marker(MARK) is not None or LEDGER in item.stash
        return marked or self._planned is not None or item.path.resolve().is_relative_to(BUNDLED_SUITES)

    def _read_lists(self, ids: list[str]) -> None:
        if selectors := self._config.getoption("specparity_require"):
            required = Catalogue(ids, named_groups(ids)).select(selectors)
            insist(not required.problems, f"--specparity-require: {'; '.join(required.problems)}")
            self._required = frozenset(required.ids)
        if path := self._config.getoption("specparity_waivers"):
            self._waivers = waivers_by_case(read_waivers(path), ids)

    def _refuse(self, error: InputError, items: list[pytest.Item]) -> None:
        report = pytest.CollectReport("", "skipped", None, [])
        attach(report, BadInput(str(error)))
        self._config.hook.pytest_collectreport(report=report)
        items.clear()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        by_id = {_id(item): item for item in items}
        if self._planned is not None:
            items[:] = [by_id[id] for id in self._planned if id in by_id]
        try:
            yield  # The fixtures read the engine's name and its configuration here.
            self._read_lists(list(by_id))
        except InputError as error:
            self._refuse(error, items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        workers.stop_when_told(session)
        # A case on the tiny models adds up its sums in the same order with and without workers.
        options = self._config.stash[OPTIONS]
        tiny = not (options.outside or options.model or self._config.option.collectonly)
        if tiny and "OMP_NUM_THREADS" not in os.environ and all(map(self._is_case, session.items)):
            hardware.use_one_thread()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        """Runs the test, and then checks its required evidence, once every comparison has held."""
        ledger = item.stash.get(LEDGER, Ledger())
        ledger.patient = _id(item) in self._waivers
        try:
            yield
        except (NotExercised, Unsupported, pytest.skip.Exception):
            if ledger.wrong_counts is None:
                raise
        if ledger.wrong_counts:
            raise Failure(ledger.wrong_counts)
        item.stash.get(LEDGER, ledger).weigh()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not self._is_case(item):
            return report
        if call.when == "setup":
            item.stash[_SO_FAR] = Case(_id(item), Verdict.PASSED)
            attach(report, Started(_id(item)))
        case = item.stash.get(_SO_FAR, Case(_id(item), Verdict.PASSED))
        if case is not None and call.excinfo:
            case = self._after_error(item, case, outcomes.first_cause(call.excinfo.value), report)
        if case is not None:
            case = replace(case, seconds=round(case.seconds + call.duration, 4))
            if call.when == "teardown":
                attach(report, self._finish(item, case))
        item.stash[_SO_FAR] = case
        return report

    def _after_error(
        self, item: pytest.Item, so_far: Case, error: BaseException, report: pytest.TestReport
    ) -> Case | None:
        if isinstance(error, InputError):
            attach(report, BadInput(str(error)))
            item.session.shouldstop = "specparity stopped on bad input"
            return None
        if isinstance(error, Deferred) and self._rounds.put_off(item, str(error), report):
            return None
        if so_far.verdict in RED:
            return so_far
        case = replace(outcomes.from_error(so_far.id, error, report.longreprtext), seconds=so_far.seconds)
        if case.verdict is Verdict.UNSUPPORTED and case.id in self._required:
            reason = f"required, but unsupported: {case.reason}"
            case = replace(case, verdict=Verdict.NOT_EXERCISED, reason=reason, detail=reason)
        if hasattr(report, "wasxfail"):
            return replace(case, verdict=Verdict.WAIVED, waiver=f"marked xfail: {report.wasxfail}")
        case = waive(case, self._waivers.get(case.id, ()), date.today())
        if case.verdict is Verdict.UNSUPPORTED:
            skip(report, case.reason or "")
        elif case.verdict is Verdict.WAIVED:
            report.outcome, report.wasxfail = "skipped", f"waived: {case.waiver}"
        elif report.skipped or isinstance(error, Failure) or case.verdict is Verdict.NOT_EXERCISED:
            report.outcome, report.longrepr = "failed", f"{case.verdict}: {case.detail}"
        return case

    def _finish(self, item: pytest.Item, case: Case) -> Finished:
        if case.verdict is Verdict.PASSED:
            case = waive(case, self._waivers.get(case.id, ()), date.today())
        case = outcomes.with_counts(case, item.stash.get(LEDGER, Ledger()))
        return Finished(case, self._config.stash[ENVIRONMENT])
