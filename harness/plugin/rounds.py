"""Cases that wait for a server which is down run again after the others."""

import pytest

from specparity.harness.plugin.messages import skip
from specparity.harness.stash import OPTIONS

_PUT_OFF = "specparity_put_off"


class Rounds:
    """A round makes progress when a case finishes, or waits for something that it has not waited for before."""

    def __init__(self) -> None:
        self._waiting: list[pytest.Item] = []
        self._waits: set[tuple[str, str]] = set()
        self._open = False

    def put_off(self, item: pytest.Item, wait: str, report: pytest.TestReport) -> bool:
        """False when no round will follow, which makes the wait an error."""
        if self._open:
            self._waiting.append(item)
            self._waits.add((item.nodeid, wait))
            skip(report, wait)
            setattr(report, _PUT_OFF, True)
        return self._open

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return ("", "", "") if hasattr(report, _PUT_OFF) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        option = session.config.option
        broken = session.testsfailed and not option.continue_on_collection_errors
        if not session.config.stash[OPTIONS].outside or option.collectonly or broken:
            return None
        items, self._open = session.items, True
        while items:
            self._waiting, waits = [], len(self._waits)
            self._run_round(session, items)
            self._open = len(self._waiting) < len(items) or len(self._waits) > waits
            items = self._waiting
        return True

    def _run_round(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        # With the session as the last item's successor, session fixtures and their servers outlive the round.
        for item, successor in zip(items, [*items[1:], session], strict=True):
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=successor)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
